"""Quantisation as a stage of a compile, and as something to check again later."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import onnx_ir

from blockc.backends.base import Backend
from blockc.bundle.folder import GRAPH, Bundle
from blockc.bundle.manifest import Loss, Quantization
from blockc.bundle.signature import Signature
from blockc.dtypes import DType
from blockc.errors import InputError, suggest
from blockc.frontend.weights import Parameters
from blockc.onnx.lowering import Lowered
from blockc.progress import Progress
from blockc.quantization.calibration import Calibration, calibration_for
from blockc.quantization.encoding import decode
from blockc.quantization.formats import Format
from blockc.quantization.kernel_check import check_kernels
from blockc.quantization.loss_check import check_loss, default_bound
from blockc.quantization.matrix import Quantized
from blockc.quantization.product_check import check_products
from blockc.quantization.quantizer import KINDS, Request, quantize
from blockc.runtime.engine import Engine
from blockc.runtime.text import Tokenizer
from blockc.spec import SpecFile
from blockc.verify import Reference
from blockc.verify.rows import Probe


@dataclass(frozen=True)
class Options:
    kind: str
    calibration: Path | None
    keep_wide: tuple[str, ...]
    max_loss: float | None


def options_for(
    kind: str | None,
    calibration: str | os.PathLike[str] | None,
    keep_wide: Iterable[str],
    max_loss: float | None,
    fuse: bool,
) -> Options | None:
    patterns = (keep_wide,) if isinstance(keep_wide, str) else tuple(keep_wide)
    if kind is None:
        if calibration is not None or patterns or max_loss is not None:
            raise InputError(
                "--calibration, --keep-wide and --max-loss have no effect by themselves", "add --quantize"
            )
        return None
    if kind not in KINDS:
        raise InputError(f"there is no quantisation `{kind}`", suggest(str(kind), KINDS))
    if not fuse:
        raise InputError(
            "the plain operators of --no-fuse cannot hold quantised weights", "remove one of the two"
        )
    if max_loss is not None and not (isinstance(max_loss, Real) and 0 < float(max_loss) < math.inf):
        raise InputError(f"--max-loss is {max_loss!r}", "give a number above 0")
    return Options(kind, None if calibration is None else Path(calibration), patterns, max_loss)


@dataclass(frozen=True)
class Quantizing:
    options: Options
    calibration: Calibration
    parameters: Parameters
    wide: dict[str, str]

    def record(self, file: SpecFile, lowered: Lowered) -> Quantization:
        matrices = {name: x for name, x in self.parameters.items() if isinstance(x, Quantized)}
        return Quantization(
            kind=self.options.kind,
            rounds_activations=any(each.format.activations for each in matrices.values()),
            calibration=self.calibration.name,
            most_loss=self.options.max_loss or default_bound(file.spec, self.options.kind),
            matrices={name: lowered.matrices[matrix] for name, matrix in matrices.items()},
            wide=self.wide,
        )


def run_quantizer(
    options: Options,
    reference: Reference,
    signature: Signature,
    tokenizer: Tokenizer | None,
    backend: Backend,
    dtype: DType,
    progress: Progress,
) -> Quantizing:
    calibration = calibration_for(reference.spec, signature, tokenizer, options.calibration)
    formats = {**backend.formats, **(backend.decoding_formats if reference.spec.generates else {})}
    request = Request(
        formats[options.kind], dtype, options.keep_wide, backend.lowering(dtype).quantizes_experts
    )
    parameters, wide = quantize(reference, calibration.rows, request, progress)
    if not any(isinstance(each, Quantized) for each in parameters.values()):
        reasons = "; ".join(dict.fromkeys(wide.values()))
        raise InputError(f"every projection would stay wide: {reasons}", "compile without --quantize")
    return Quantizing(options, calibration, parameters, wide)


def stored_matrices(bundle: Bundle) -> Parameters:
    """Rounding is not the same on every machine, so the integers are read. The loss vouches for them."""
    if not bundle.manifest.quantization:
        return {}
    held = onnx_ir.load(bundle.path / GRAPH).graph.initializers
    matrices = {}
    for name, each in bundle.manifest.quantization.matrices.items():
        arrays = {
            field: tensor.numpy()
            for field, key in each.tensors.items()
            if (tensor := held[key].const_value) is not None
        }
        matrices[name] = decode(
            arrays, each.layout, Format(**each.format), slice(*each.rows), each.input_zero
        )
    return matrices


def check_quantization(
    engine: Engine,
    file: SpecFile,
    original: Reference,
    quantized: Reference,
    probes: Sequence[Probe],
    held_out: Mapping[str, Sequence[Probe]],
    progress: Progress,
) -> tuple[int, tuple[Loss, ...]]:
    """The kernels on the CPU, and the loss on this engine. The structure is checked as in any engine."""
    progress("Checking the kernels", 0, 1)
    kernels = check_kernels(engine.bundle, file, probes)
    check_products(engine.bundle, file, quantized.parameters)
    progress("Measuring the loss", 0, 1)
    return kernels, tuple(check_loss(engine, file, original, quantized, held_out))

"""The check of a compile: the graphs on the CPU, then the plan, and then the engine itself."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir

from blockc.backends import backend_of
from blockc.bundle.folder import PROBES, Bundle, sha256
from blockc.bundle.manifest import Agreement, Manifest
from blockc.devices import CUDA
from blockc.driver.built_files import add_plan
from blockc.driver.machine import Capabilities
from blockc.dtypes import DType
from blockc.frontend.weights import Parameters
from blockc.progress import Progress
from blockc.quantization.calibration import Calibration, calibration_for
from blockc.quantization.stage import check_quantization
from blockc.runtime.engine import Engine
from blockc.runtime.replay import save_probes
from blockc.spec import SpecFile
from blockc.verify import Reference, expect, make_probes
from blockc.verify.divergence import compare_predictions, small_batches
from blockc.verify.full_length import check_full_length
from blockc.verify.probes import affordable_tokens
from blockc.verify.reference_gpu import reference_device
from blockc.verify.setups import best_engine, cpu_setups, device_setups, precisions_of
from blockc.verify.verdict import check_result, require_checkable_on_device, require_passing

_MIN_AGREEMENT_TOKENS = 256


@dataclass(frozen=True)
class Evidence:
    """What the check compares a staged bundle with."""

    file: SpecFile
    original: Parameters
    compiled: Parameters
    """As the engine holds them: rounded to its dtype, or quantised."""
    twins: Mapping[str, onnx_ir.Model]
    """For half precision, each graph lowered in fp32."""
    calibration: Calibration | None


def build_and_check(
    bundle: Bundle, evidence: Evidence, machine: Capabilities, progress: Progress
) -> Manifest:
    """The bundle's manifest, with its plan and its check. Raises `CheckError` unless all passes."""
    manifest = bundle.manifest
    file = evidence.file
    can_run = not machine.why_not_run
    device = reference_device(file.spec, can_run and manifest.device == CUDA)
    reference = Reference(file.spec, evidence.compiled, device=device.name)
    probes = make_probes(file.spec, manifest.signature)
    expected = expect(file, reference, probes, precisions_of(manifest), progress)
    if not backend_of(manifest.target).can_trace:
        require_checkable_on_device(expected, manifest.precision)
    outcomes = require_passing(cpu_setups(bundle, evidence.twins), expected, progress)
    if machine.builds_plan:
        bundle = Bundle(bundle.path, add_plan(bundle, machine.architecture, progress))
    if can_run:
        outcomes += require_passing(device_setups(bundle), expected, progress)
    check, expected = check_result(manifest, outcomes, machine.why_not_run)

    full_length = check_full_length(bundle, reference, device.spare_bytes, check.longest, progress)
    check = check.model_copy(update={"full_length": full_length})
    original = replace(reference, parameters=evidence.original)
    if calibration := evidence.calibration:
        kernels, losses = check_quantization(
            best_engine(bundle, can_run), file, original, reference, probes, calibration.held_out, progress
        )
        check = check.model_copy(update={"kernels": kernels, "losses": losses})
    if manifest.decoding and manifest.dtype is not DType.FP32 and manifest.weights.source:
        progress("Comparing predictions", 0, 1)
        agreement = _agreement(best_engine(bundle, can_run), original)
        check = check.model_copy(update={"agreement": agreement})

    save_probes(bundle.path / PROBES, expected.stored(manifest.signature, manifest.precision))
    files = bundle.manifest.files | {PROBES: sha256(bundle.path / PROBES)}
    return bundle.manifest.model_copy(update={"check": check, "files": files})


def _agreement(engine: Engine, original: Reference) -> Agreement:
    """On text if the model reads any. A CPU takes only as much of it as it can afford."""
    spec = original.spec
    ((inputs, probes),) = calibration_for(spec, engine.signature, engine.tokenizer, None).held_out.items()
    if original.device != CUDA:
        probes = small_batches(probes, max(_MIN_AGREEMENT_TOKENS, affordable_tokens(spec)))[0]
    found = compare_predictions(engine, original, probes)
    return Agreement(inputs=inputs, **found._asdict())

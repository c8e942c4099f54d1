"""Starts a graph as it is, or edited: widened, rounded, or with its inner values as outputs."""

import itertools
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from blockc.backends.onnxruntime.cpu_runner import CpuRunner
from blockc.backends.onnxruntime.library import NAME, new_options, onnxruntime
from blockc.backends.onnxruntime.support import NOT_ON_CPU
from blockc.backends.runner import Runner, Tensors
from blockc.errors import InputError, MachineError, listing
from blockc.onnx.conventions import MIN_EXTERNAL_BYTES
from blockc.onnx.interpreter.table import Unmodelled
from blockc.verify.comparison import RunFailure
from blockc.verify.executor import Executor
from blockc.verify.external.file import constants, nodes, read_graph, varying
from blockc.verify.external.precision import widen

SUM = ":sum"
"""After a fused norm's result, the name of the sum that it was made from."""
Edit = Callable[[ir.Model], object]

_FATAL_ONLY = 4
_LACKING = (
    "NOT_IMPLEMENTED",
    "is not a registered function/op",
    "Unsupported model IR version",
    "only *guarantees*",
)


class InstrumentedGraph:
    def __init__(self, path: Path, model: ir.Model, folder: Path) -> None:
        """`folder` is for the edited graphs, which share one copy of the weights."""
        self._path = path
        self._folder = folder
        self._numbers = itertools.count()
        self._gpu_only = sorted({node.op_type for node in nodes(model)} & NOT_ON_CPU)

    @property
    def halves(self) -> dict[str, ir.DataType]:
        return self._base[1]

    def as_it_is(self) -> Runner:
        return self.start() if self._gpu_only else _Runtime(self._path, self._path, is_optimised=True)

    def require_valid(self) -> None:
        """Widening would mend a graph whose types do not fit. A missing half-precision kernel is no fault."""
        with suppress(MachineError):
            _Runtime(self._path, self._path, is_optimised=False)

    def widened(self) -> ir.Model:
        return ir.load(self._base[0])

    def start(self, *edits: Edit) -> Runner:
        """No optimiser runs, since it would undo the edits."""
        model = self.widened()
        for edit in edits:
            edit(model)
        if self._gpu_only:
            try:
                return _Interpreted(Executor(model))
            except Unmodelled as error:
                cause = f"{NAME} has no CPU kernel for {listing(self._gpu_only)}, and {error}"
                raise MachineError(
                    cause, "validate the graph from before it was optimised for a GPU"
                ) from None
        return _Runtime(self._save(model), self._path, is_optimised=False)

    @cached_property
    def _base(self) -> tuple[Path, dict[str, ir.DataType]]:
        model = read_graph(self._path)
        halves = widen(model)
        return self._save(model), halves

    def _save(self, model: ir.Model) -> Path:
        path = self._folder / f"{next(self._numbers)}.onnx"
        new = {
            value: tensor
            for value in constants(model)
            if (tensor := value.const_value) is not None
            and tensor.nbytes >= MIN_EXTERNAL_BYTES
            and not (isinstance(tensor, ir.ExternalTensor) and Path(tensor.base_dir) == self._folder)
        }
        try:
            written = ir.external_data.convert_tensors_to_external(
                list(new.values()), self._folder, f"{path.name}.data"
            )
            for value, tensor in zip(new, written, strict=True):
                value.const_value = tensor
            for value in constants(model):
                if (
                    value not in new
                    and isinstance(small := value.const_value, ir.ExternalTensor)
                    and small.nbytes < MIN_EXTERNAL_BYTES
                ):
                    value.const_value = ir.tensor(small.numpy().copy(), name=value.name)
            ir.save(model, path)
        except OSError as error:
            raise MachineError(
                f"cannot write to {self._folder}: {error.strerror}", "set TMPDIR to a folder with room"
            ) from None
        return path


def expose(model: ir.Model, wanted: Collection[str] | None) -> None:
    """Makes outputs of these values, or of all that depend on the inputs."""
    for node in model.graph:
        if node.op_type.startswith("Skip") and node.op_type.endswith("LayerNormalization"):
            count = len(node.outputs)
            node.resize_outputs(4)  # the last is the residual sum
            for value in node.outputs[count:]:
                value.name = ""
            node.outputs[3].name = node.outputs[3].name or f"{node.outputs[0].name}{SUM}"
    live = varying(model)
    for value in (value for node in model.graph for value in node.outputs):
        name = value.name or ""
        is_original = value in live and not name.endswith((":wide", ":narrow"))
        is_wanted = is_original if wanted is None else name in wanted
        if name and is_wanted and not value.is_graph_output():
            model.graph.outputs.append(value)


@dataclass
class _Interpreted:
    executor: Executor
    device = Executor.device

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        try:
            return self.executor.run(inputs)
        except (Unmodelled, RuntimeError, IndexError) as error:
            raise RunFailure(str(error)) from None


class _Runtime:
    device = CpuRunner.device

    def __init__(self, path: Path, original: Path, is_optimised: bool) -> None:
        options = new_options()
        options.log_severity_level = _FATAL_ONLY  # errors are raised too
        if not is_optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session: Any = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # its exception types share no other base
            cause = f"{NAME} cannot load {original}: {_gist(error).replace(str(path), str(original))}"
            if any(sign in str(error) for sign in _LACKING):
                raise MachineError(
                    cause, "upgrade it, or export with an opset, operators and types that it has"
                ) from None
            raise InputError(cause, "export it again") from None
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        try:
            return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))
        except Exception as error:  # likewise
            raise RunFailure(_gist(error)) from None


def _gist(error: Exception) -> str:
    """Without the runtime's own source paths and C++ signatures."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    return " ".join(re.sub(r"\S+\.(?:cc|h):\d+ .*?(?:was false\.|\)(?: const)? (?=[A-Z]))", "", text).split())

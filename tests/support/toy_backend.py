"""A whole backend in one file: standard ONNX on ONNX's own evaluator."""

import onnx
import onnx.reference

from blockc.backends.base import Backend
from blockc.backends.runner import EntryRunner
from blockc.onnx import standard_ops
from blockc.onnx.config import GROUPING_PASSES, LoweringConfig


class Toy(Backend):
    name = "toy"

    def lowering(self, dtype):
        return LoweringConfig(dtype, opset=23, passes=GROUPING_PASSES, rules=standard_ops.RULES)

    def load(self, bundle, entry, threads, spin):
        return ToyRunner(onnx.load(bundle.path / entry.graph))


class ToyRunner(EntryRunner):
    device = "the CPU, on ONNX's evaluator"

    def __init__(self, model):
        self._evaluator = onnx.reference.ReferenceEvaluator(model)

    def run(self, inputs):
        return dict(zip(self._evaluator.output_names, self._evaluator.run(None, inputs), strict=True))

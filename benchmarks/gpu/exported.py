"""The peer that TensorRT's users have today: a plan built from `torch.onnx.export`.

It gets blockc's own pinned transfers and CUDA graphs, so that the two differ only in their plans.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir
import torch

from benchmarks.gpu.workloads import ENCODER, Workload
from blockc.backends.cuda.driver import find_gpu
from blockc.backends.cuda.runner import NO_CACHES
from blockc.backends.tensorrt.builder import build_plan
from blockc.backends.tensorrt.library import library
from blockc.backends.tensorrt.profiles import Bounds
from blockc.backends.tensorrt.runner import LoadedPlan, TensorRTWorker
from blockc.bundle.signature import BATCH, SEQUENCE, Entry, TensorSpec
from blockc.progress import silent

_RESULT = "result"


class _Head(torch.nn.Module):
    """Mean-pooled embeddings, or the logits of the next token."""

    def __init__(self, module: Any, pools: bool) -> None:
        super().__init__()
        self.module = module
        self.pools = pools

    def forward(self, ids: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        if not self.pools:
            return self.module(ids, use_cache=False, logits_to_keep=1).logits[:, 0].float()
        states = self.module(ids, mask).last_hidden_state.float()
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def build_exported(target: str, module: Any, workload: Workload, folder: Path, architecture: str) -> Entry:
    """With fused attention, and tuned for this very workload."""
    names = ["ids", "mask"] if workload.model == ENCODER else ["ids"]
    graph = folder / "exported.onnx"
    torch.onnx.export(
        _Head(module, workload.model == ENCODER).eval(),
        tuple(torch.ones(2, 9, dtype=torch.int64, device=module.device) for _ in names),
        graph,
        input_names=names,
        output_names=[_RESULT],
        dynamic_shapes=[{0: BATCH, 1: SEQUENCE}] * len(names),
        opset_version=23,
        verbose=False,
    )
    rows, length = len(workload.lengths), max(workload.lengths)
    profile = {BATCH: Bounds(1, rows, max(rows, 2)), SEQUENCE: Bounds(1, length, 2 * length)}
    plan = graph.with_suffix(".plan")
    build_plan(library(target), graph, plan, [profile], (architecture,), False, silent)
    width = onnx_ir.load(graph).graph.outputs[0].shape[1]
    return Entry(
        graph=graph.name,
        plan=plan.name,
        inputs=dict.fromkeys(names, TensorSpec(dtype="int64", shape=(BATCH, SEQUENCE))),
        outputs={_RESULT: TensorSpec(dtype="float32", shape=(BATCH, width))},
    )


def load_exported(target: str, folder: Path, entry: Entry) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    gpu = find_gpu()
    worker = TensorRTWorker(LoadedPlan(library(target), folder / entry.plan, ""), entry, None)

    def run(*batch: np.ndarray) -> np.ndarray:
        with gpu.current():
            return worker.run(dict(zip(entry.inputs, batch, strict=False)), [_RESULT], NO_CACHES, {})[_RESULT]

    return run

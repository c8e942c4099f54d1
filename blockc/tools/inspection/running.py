"""What only a run can show: each stage's error, and how large its values get."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from blockc.bundle.folder import Bundle
from blockc.bundle.manifest import Measure
from blockc.progress import Progress
from blockc.spec import SpecFile
from blockc.verify import Reference, expect
from blockc.verify.rows import Probe, rows_of
from blockc.verify.runners import OnCpu
from blockc.verify.sublayers import judge_sublayers

FP16_LIMIT = 65504


@dataclass(frozen=True)
class Range:
    stage: str
    stream: float | None
    """The largest magnitude in the residual stream after the stage. None for nodes of no known stage."""
    peak: float
    """The largest magnitude that its projections and norms take or give, or that a graph's nodes give."""
    where: str

    @property
    def headroom(self) -> float:
        return FP16_LIMIT / self.peak if self.peak else float("inf")


def stage_errors(
    bundle: Bundle, file: SpecFile, reference: Reference, probes: list[Probe], progress: Progress
) -> dict[str, Measure]:
    """Each stage's error, on the engine's own input to that stage."""
    manifest = bundle.manifest
    expected = expect(file, reference, probes, [manifest.graph_precision], progress)
    progress("Checking each sublayer", 0, 1)
    judged = judge_sublayers(
        OnCpu(Bundle(bundle.path, manifest.as_exported())), expected, manifest.graph_precision
    )
    return {each.stage: each.measure for each in judged}


def stage_ranges(reference: Reference, probes: Sequence[Probe], progress: Progress) -> list[Range]:
    """In the fp32 reference, which does not overflow."""
    watched = dict[str, dict[str, float]]()
    ranges = []
    progress("Measuring the ranges", 0, 1)
    for stage, states, found in reference.walk(
        rows_of(probes), lambda stage: watched.setdefault(stage.name, _watch(stage.name, stage.module))
    ):
        peaks = watched[stage.name]
        rows = found.get(stage.stream) or [row[stage.stream] for row in states]
        stream = max(float(abs(row).max(initial=0)) for row in rows)
        peaks["the residual stream"] = stream
        where = max(reversed(peaks), key=peaks.__getitem__)
        ranges.append(Range(stage.name, stream, peaks[where], where.removeprefix(f"{stage.name}.")))
    return ranges


def _watch(scope: str, module: torch.nn.Module) -> dict[str, float]:
    peaks: dict[str, float] = {}
    names = {part: name for name, part in module.named_modules(prefix=scope)}

    def note(part: torch.nn.Module, inputs: tuple[torch.Tensor, ...], result: torch.Tensor) -> None:
        for label, x in ((f"{names[part]}'s input", inputs[0]), (names[part], result)):
            peaks[label] = max(peaks.get(label, 0.0), float(x.abs().max()) if x.numel() else 0.0)

    for part in names:
        if isinstance(part, torch.nn.Linear | torch.nn.LayerNorm | torch.nn.RMSNorm):
            part.register_forward_hook(note)
    return peaks

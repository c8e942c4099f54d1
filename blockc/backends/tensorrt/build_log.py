"""Reads a plan's kernels and scratch memory from its builder's log, which needs no GPU."""

import re
from collections.abc import Sequence

from blockc.bundle.kernels import Kernel, KernelList

_LAYER = re.compile(r"^Name: (?P<name>.*?), LayerType: (?P<kind>\w+),(?P<rest>.*)", re.MULTILINE)
_SHORT_LAYER = re.compile(r"^Layer\((?P<kind>\w+)\): (?P<name>.*?), Tactic:(?P<rest>.*)", re.MULTILINE)
_TENSOR = re.compile(r"Dimensions: (\[[^\]]*\]),.*?Datatype: (\w+)")
_PROFILE = re.compile(r" \[profile (\d+)\]")
_SCRATCH = re.compile(r"Total Activation Memory: (\d+)")
_LAUNCH_NOTHING = {"signal", "wait", "shape_call", "reshape", "cast", "NoOp"}


def read_log(log: str, entry: str, phases: Sequence[str | None]) -> list[KernelList]:
    """One list for each profile."""
    by_profile: list[list[Kernel]] = [[] for _ in phases]
    profile = 0
    for layer in list(_LAYER.finditer(log)) or _SHORT_LAYER.finditer(log):
        # Profiles come in order, and only some of their layers mention them.
        profile = max([profile, *map(int, _PROFILE.findall(layer[0]))])
        if layer["kind"] not in _LAUNCH_NOTHING:
            inputs, _, outputs = layer["rest"].partition("Outputs:")
            name = _PROFILE.sub("", layer["name"])
            kernel = Kernel(name=name, kind=layer["kind"], inputs=_tensors(inputs), outputs=_tensors(outputs))
            by_profile[profile].append(kernel)
    scratch = dict(enumerate(map(int, _SCRATCH.findall(log))))
    return [
        KernelList(entry=entry, phase=phase, kernels=tuple(by_profile[at]), scratch_bytes=scratch.get(at))
        for at, phase in enumerate(phases)
    ]


def _tensors(text: str) -> tuple[str, ...]:
    return tuple(dtype + shape for shape, dtype in _TENSOR.findall(text))

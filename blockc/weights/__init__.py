"""Checkpoints to named lazy tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from blockc.errors import InputError
from blockc.spec import SpecFile
from blockc.weights.binding import bind
from blockc.weights.checkpoint import read_checkpoint
from blockc.weights.layout import Layout, build_layout, shipped_layouts
from blockc.weights.seeded import seeded_weights
from blockc.weights.sources import Source, find_source
from blockc.weights.tensors import Weight

__all__ = ["Parameters", "Weight", "Weights", "load_weights"]

Parameters = Mapping[str, Weight]
"""A weight for each name in `parameter_shapes`."""


@dataclass(frozen=True)
class Weights:
    parameters: Parameters
    source: Source | None = None
    layout: Layout | None = None
    seed: int | None = None


def load_weights(file: SpecFile) -> Weights:
    """Find every parameter of the spec. No values are read yet."""
    written = file.written.weights
    if written.source is None:
        seed = written.seed or 0
        return Weights(seeded_weights(file.spec, seed), seed=seed)
    layouts = _layouts(file)
    try:
        source = find_source(written.source, written.revision, file.source_folder)
        tensors = read_checkpoint(source.files, written.key)
    except OSError as error:
        cause = f"cannot read {error.filename or written.source}: {error.strerror or error}"
        raise InputError(cause, "check the path and its permissions", file.place("weights.source")) from None
    except InputError as error:
        raise _placed(error, file, "weights.source") from None
    binding = max((bind(file.spec, layout, tensors) for layout in layouts), key=lambda b: len(b.used))
    if binding.problems:
        raise _placed(
            InputError(binding.problems), file, "weights.layout" if written.layout else "weights.source"
        )
    return Weights(binding.weights, source, binding.layout)


def _layouts(file: SpecFile) -> list[Layout]:
    """The spec's layout, or else all that could fit. They share no names, so at most one does."""
    written, node = file.written.weights.layout, file.root.find(("weights", "layout"))
    if written and node:
        return [build_layout(written, node, file.path.parent)]
    return [Layout("blockc's own names"), *shipped_layouts()]


def _placed(error: InputError, file: SpecFile, key: str) -> InputError:
    return InputError(
        [replace(problem, place=problem.place or file.place(key)) for problem in error.problems]
    )

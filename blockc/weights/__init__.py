"""Checkpoints to named lazy tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from blockc.errors import InputError
from blockc.hub.repository import Folder, HubModel, find_repository
from blockc.spec import SpecFile
from blockc.weights.binding import bind, bind_any
from blockc.weights.checkpoint import read_checkpoint
from blockc.weights.layout import Layout, build_layout
from blockc.weights.seeded import seeded_weights
from blockc.weights.sources import Source
from blockc.weights.tensors import Rounded, Weight

__all__ = ["Parameters", "Weight", "Weights", "load_weights"]

Parameters = Mapping[str, Weight]
"""A weight for each name in `parameter_shapes`."""


@dataclass(frozen=True)
class Weights:
    parameters: Parameters
    source: Source | None = None
    layout: Layout | None = None
    seed: int | None = None
    is_bf16: bool = False
    """Whether the checkpoint holds bf16 tensors."""

    def rounded(self, dtype: str) -> Parameters:
        """The parameters as an engine of this dtype holds them. The reference is given the same."""
        if dtype == "fp32":
            return self.parameters
        half = {"fp16": torch.float16, "bf16": torch.bfloat16}[dtype]
        return {name: Rounded(weight, half, name) for name, weight in self.parameters.items()}


def load_weights(file: SpecFile, repository: Folder | HubModel | None = None) -> Weights:
    """Find every parameter of the spec. `repository` is its source, if that has been found already."""
    written = file.written.weights
    if written.source is None:
        seed = written.seed or 0
        return Weights(seeded_weights(file.spec, seed), seed=seed)
    node = file.root.find(("weights", "layout"))
    layout = build_layout(written.layout, node, file.path.parent) if written.layout and node else None
    try:
        source = Source(repository or find_repository(written.source, written.revision, file.source_folder))
        tensors = read_checkpoint(source, written.key)
        binding = bind(file.spec, layout, tensors) if layout else bind_any(file.spec, tensors)
        _require_model_type(source, binding.layout)
    except OSError as error:
        cause = f"cannot read {error.filename or written.source}: {error.strerror or error}"
        raise InputError(cause, "check the path and its permissions", file.place("weights.source")) from None
    except InputError as error:
        raise _placed(error, file, "weights.source") from None
    if binding.problems:
        raise _placed(InputError(binding.problems), file, "weights.layout" if layout else "weights.source")
    is_bf16 = any(tensors[name].dtype == "bfloat16" for name in binding.used)
    return Weights(binding.weights, source, binding.layout, is_bf16=is_bf16)


def _require_model_type(source: Source, layout: Layout) -> None:
    found = source.repository.json("config.json").get("model_type") if layout.model_types else None
    if found and found not in layout.model_types:
        raise InputError(
            f"`config.json` says that this is a `{found}` model, "
            f"and the layout is for `{layout.model_types[0]}`",
            "the same names can hide other mathematics, as with RoBERTa's positions. Try `blockc import`; "
            f"or if it computes the same, write `layout: {{base: {layout.name}, model_type: {found}}}` "
            "and prove it with `against`",
        )


def _placed(error: InputError, file: SpecFile, key: str) -> InputError:
    return InputError(
        [replace(problem, place=problem.place or file.place(key)) for problem in error.problems]
    )

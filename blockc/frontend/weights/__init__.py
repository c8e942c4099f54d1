"""Checkpoints to named lazy tensors."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from blockc.dtypes import DType
from blockc.errors import InputError, listing
from blockc.frontend.hub.repository import Folder, HubModel, find_repository
from blockc.frontend.weights.binding import bind, bind_any
from blockc.frontend.weights.checkpoint import read_checkpoint
from blockc.frontend.weights.layout import Layout, build_layout
from blockc.frontend.weights.lora import Adapter, Updates, merged, read_adapter, unmerged
from blockc.frontend.weights.seeded import seeded_updates, seeded_weights
from blockc.frontend.weights.slots import Slot
from blockc.frontend.weights.sources import Source
from blockc.frontend.weights.tensors import Rounded, Stored, Weight, torch_dtype
from blockc.spec import SpecFile
from blockc.spec.parameters import is_table

__all__ = ["Parameters", "Weight", "Weights", "bind_tensors", "load_weights"]

Parameters = Mapping[str, Weight]
"""A weight for each name in `parameter_shapes`, and any switchable adapters' under their `lora_names`."""


@dataclass(frozen=True)
class Weights:
    parameters: Parameters
    source: Source | None = None
    layout: Layout | None = None
    seed: int | None = None
    is_bf16: bool = False
    """Whether the checkpoint holds bf16 tensors."""
    adapters: Mapping[str, Source] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    """The checkpoint's learned tensors that are left out only by the user's own `ignore`."""

    def rounded(self, dtype: DType, only_matrices: bool = False) -> Parameters:
        """The parameters as an engine of this dtype holds them. The reference gets the same values."""
        if dtype is DType.FP32:
            return self.parameters
        # By weight and not by name, so that a table which is tied to a matrix is rounded with it.
        matrices = {
            weight
            for name, weight in self.parameters.items()
            if len(weight.shape) > 1 and not (is_table(name) or ".router." in name)
        }
        return {
            name: weight
            if only_matrices and weight not in matrices
            else Rounded(weight, torch_dtype(dtype), name)
            for name, weight in self.parameters.items()
        }


def load_weights(
    file: SpecFile,
    repository: Folder | HubModel | None = None,
    fresh: Container[str] = (),
    layout: Layout | None = None,
) -> Weights:
    """Find every parameter of the spec, except that the `fresh` ones may be missing.

    `repository` and `layout` stand in for the spec's, where they are known already.
    """
    spec = file.spec
    written = file.written.weights
    wanted = file.written.lora.adapters if file.written.lora else {}
    if written.source is None:
        seed = written.seed or 0
        with _errors_at(file, "lora"):
            updates = [seeded_updates(spec, seed, *named) for named in wanted.items()]
            return Weights(_adapted(file, seeded_weights(spec, seed), updates), seed=seed)
    adapters: dict[str, Adapter] = {}
    for name, each in wanted.items():
        with _errors_at(file, f"lora.adapters.{name}"):
            adapters[name] = read_adapter(str(each.source), each.revision, file.path.parent)
    retrained = {name for adapter in adapters.values() for name in adapter.retrained}

    def excused(slot: Slot, layout: Layout) -> bool:
        return all(name in fresh for name in slot.parameters) or not retrained.isdisjoint(slot.names(layout))

    node = file.root.find(("weights", "layout"))
    if written.layout and node and not layout:
        layout = build_layout(written.layout, node, file.path.parent)
    with _errors_at(file, "weights.source"):
        repository = repository or find_repository(written.source, written.revision, file.source_folder)
        source = Source(repository, modules=written.modules)
        tensors = read_checkpoint(source, written.key)
        binding = bind(spec, layout, tensors, excused) if layout else bind_any(spec, tensors, excused)
        _require_model_type(source, binding.layout)
    with _errors_at(file, "weights.layout" if layout else "weights.source"):
        if binding.problems:
            raise InputError(binding.problems)
    with _errors_at(file, "lora"):
        replaced: dict[str, Weight] = {}
        for adapter in adapters.values():
            replaced |= adapter.replacements(spec, binding)
        if replaced and spec.adapters:
            cause = f"a switchable adapter cannot replace whole tensors: {listing(replaced)}"
            raise InputError(cause, "use `mode: merged`, and compile an engine for each adapter")
        updates = [each.updates(spec, binding) for each in adapters.values()]
        parameters = _adapted(file, binding.weights | replaced, updates)
    return Weights(
        parameters,
        source,
        binding.layout,
        is_bf16=any(tensors[name].dtype == "bfloat16" for name in binding.used),
        adapters={name: adapter.source for name, adapter in adapters.items()},
        ignored=tuple(binding.ignored),
    )


def bind_tensors(file: SpecFile, tensors: Mapping[str, Stored]) -> Parameters:
    """The parameters of a spec that states its layout, from a checkpoint that has been read already."""
    written, node = file.written.weights.layout, file.root.find(("weights", "layout"))
    assert written
    assert node
    binding = bind(file.spec, build_layout(written, node, file.path.parent), tensors, lambda *_: False)
    if binding.problems:
        raise InputError(binding.problems)
    return binding.weights


def _adapted(file: SpecFile, parameters: Parameters, adapters: list[Updates]) -> Parameters:
    for number, updates in enumerate(adapters, start=1):
        if file.spec.adapters:
            parameters = {**parameters, **unmerged(updates, number)}
        else:
            parameters = merged(parameters, updates)
    return parameters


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


@contextmanager
def _errors_at(file: SpecFile, key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot read {error.filename or f'`{key}`'}: {error.strerror or error}"
        raise InputError(cause, "check the path and its permissions", file.place(key)) from None
    except InputError as error:
        problems = [replace(each, place=each.place or file.place(key)) for each in error.problems]
        raise InputError(problems) from None

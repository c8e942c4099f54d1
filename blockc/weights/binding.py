"""Applies a layout to a checkpoint. Every parameter must be filled, and every tensor used or ignored."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from blockc.errors import InputError, Problem, listing, suggest
from blockc.spec import Spec, parameter_shapes
from blockc.spec.parameters import Shapes, ties
from blockc.weights.checkpoint import unwrapped
from blockc.weights.layout import Entry, Layout, read_layout, shipped_layouts
from blockc.weights.tensors import Filled, Reshaped, Rows, Shifted, Stored, Transposed, Weight

_MOST_NAMES = 20
_OWN_NAMES = Layout("blockc's own names")
# Other families share their names with models that compute something else, so a spec must name them.
_RECOGNISED_BY_NAMES = ("bert", "torch-encoder", "torch-decoder", "torch-transformer")
_SWITCHES = {
    "final_norm": "`final_norm: true`",
    "embeddings.norm": "`embeddings.norm: true`",
    "embeddings.token": "`embeddings.vocab`",
    "embeddings.token_type": "`embeddings.token_types`",
    "embeddings.position": "`positions`",
    "layers.{i}.ffn.gate": "a gated activation",
    "head.dense": "`head.dense`",
    "head.output": "a `head` that gives logits",
}


@dataclass(frozen=True)
class Slot:
    """Parameters that lie stacked in one checkpoint tensor."""

    parameters: tuple[str, ...]
    sources: tuple[str, ...]
    transpose: bool = False
    by_head: bool = False
    plus: float = 0.0
    absent: float | None = None
    expert: int | None = None
    """Set if the tensor holds all the experts."""

    def names(self, layout: Layout) -> list[str]:
        return [unwrapped(prefix + name) for name in self.sources for prefix in (*layout.prefixes, "")]

    def split(self, stacked: Weight, spec: Spec, shapes: Shapes) -> dict[str, Weight]:
        groups = _groups(spec, self)
        if len(self.parameters) == 1:
            return {self.parameters[0]: stacked}
        parts: dict[str, Weight] = {}
        start = 0
        for name in self.parameters:
            stop = start + shapes[name][0] // groups
            parts[name], start = Rows(stacked, start, stop, groups), stop
        return parts


@dataclass
class Binding:
    layout: Layout
    slots: dict[str, Slot] = field(default_factory=dict)
    """By parameter."""
    weights: dict[str, Weight] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)


def bind(
    spec: Spec, layout: Layout, tensors: Mapping[str, Stored], retrained: Mapping[str, Stored]
) -> Binding:
    """The `retrained` tensors take the place of the checkpoint's own."""
    shapes = parameter_shapes(spec)
    if tensors.keys() == shapes.keys() and not any(
        name in tensors for entry in layout.entries for name in _sources(entry)
    ):
        layout = _OWN_NAMES  # as from a model that started from the layout's checkpoint, and was trained on
    binding = Binding(layout)
    slots = binding.slots = _slots(layout, spec, shapes, tensors, binding.problems)
    missing: list[Slot] = []
    misshapen: list[str] = []
    for slot in dict.fromkeys(slots.values()):
        names = slot.names(layout)
        found = [(name, held[name]) for held in (retrained, tensors) for name in names if name in held]
        if not found and slot.absent is not None:
            binding.weights |= {part: Filled(shapes[part], slot.absent) for part in slot.parameters}
            continue
        if not found:
            missing.append(slot)
            continue
        name, tensor = found[0]
        binding.used.update(
            other for other, same in found if same is tensor or name in retrained or _same(same, tensor)
        )
        if slot.expert is not None:
            experts = spec.layers[int(slot.parameters[0].split(".")[1])].ffn.experts
            if not experts or tensor.shape[:1] != (experts.count,):
                misshapen.append(f"{name} is {list(tensor.shape)}, which is not one item for each expert")
                continue
            tensor = tensor.item(slot.expert)
        wanted = (sum(shapes[part][0] for part in slot.parameters), *shapes[slot.parameters[0]][1:])
        flip = slot.transpose and len(wanted) == 2
        wanted = wanted[::-1] if flip else wanted
        if not tensor.is_float:
            misshapen.append(f"{name} is {tensor.dtype}, not 16-, 32- or 64-bit floating point")
        elif _squeezed(tensor.shape) != _squeezed(wanted):
            misshapen.append(f"{name} is {list(tensor.shape)}, the spec needs {list(wanted)}")
        else:
            # Hand-written models keep axes of size 1 for broadcasting, as in a [1, size, width] table.
            weight: Weight = tensor if tensor.shape == wanted else Reshaped(tensor, wanted)
            weight = Transposed(weight) if flip else weight
            weight = Shifted(weight, slot.plus) if slot.plus else weight
            parts = slot.split(weight, spec, shapes)
            binding.weights |= {part: weight for part, weight in parts.items() if slots[part] == slot}
    for name, original in ties(spec).items():
        if _tie(binding, name, original):
            missing = [slot for slot in missing if slot.parameters not in ((name,), (original,))]
        else:
            missing = [slot for slot in missing if slot.parameters != (name,)]
    surplus = [
        name for name in {**tensors, **retrained} if name not in binding.used and not _ignored(name, layout)
    ]
    binding.problems += _describe(missing, surplus, misshapen, layout)
    return binding


def _tie(binding: Binding, name: str, original: str) -> bool:
    """Whether the checkpoint holds either of two tied parameters. If it holds both, they must agree."""
    held = [binding.weights[each] for each in (original, name) if each in binding.weights]
    if len(set(held)) > 1 and not held[0].load().equal(held[1].load()):
        cause = f"the spec ties `{name}` to `{original}`, and the checkpoint holds two different matrices"
        binding.problems.append(
            Problem(cause, "set `head.tied`, or `tie_word_embeddings` before an import, to false")
        )
    binding.weights |= dict.fromkeys((name, original), held[0]) if held else {}
    return bool(held)


def _sources(entry: Entry) -> set[str]:
    return {name for _, names in entry.expand(1) for name in names}


def _same(first: Stored, second: Stored) -> bool:
    """Some checkpoints hold one tensor under two of its names."""
    return first.shape == second.shape and first.load().equal(second.load())


def _groups(spec: Spec, slot: Slot) -> int:
    if not slot.by_head:
        return 1
    matches = [
        re.fullmatch(r"(encoder\.|)layers\.(\d+)\.(attention|cross_attention)\.(query|key|value)\.\w+", name)
        for name in slot.parameters
    ]
    if not (all(matches) and matches[0]):
        raise InputError(f"`by_head` cannot apply to `{slot.parameters[0]}`", "it is for `query+key+value`")
    prefix, index, sublayer, _ = matches[0].groups()
    return int(getattr(spec.stacks[prefix].layers[int(index)], sublayer).kv_heads)


def bind_any(spec: Spec, tensors: Mapping[str, Stored], retrained: Mapping[str, Stored]) -> Binding:
    """With blockc's own names or a shipped layout: the first that uses the most tensors."""
    layouts = [
        _OWN_NAMES,
        *(read_layout(shipped_layouts()[name]) for name in _RECOGNISED_BY_NAMES),
    ]
    best = max(
        (bind(spec, layout, tensors, retrained) for layout in layouts), key=lambda binding: len(binding.used)
    )
    if best.used:
        return best
    cause = f"no shipped layout fits the checkpoint's names{_indented(tensors)}"
    for layout in layouts[1:]:
        known = {
            name
            for entry in layout.entries
            for _, names in entry.expand(1)
            for name in names
            if ".0." in name
        }
        if prefix := next(
            (name.removesuffix(end) for name in tensors for end in known if name.endswith(f".{end}")), None
        ):
            raise InputError(
                cause, f"write `layout: {{base: {layout.name}, prefix: {prefix}}}` under `weights`"
            )
    raise InputError(
        cause, "map them to blockc's names in `weights.layout.map`, or let `blockc import` write the spec"
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _slots(
    layout: Layout, spec: Spec, shapes: Shapes, tensors: Mapping[str, Stored], problems: list[Problem]
) -> dict[str, Slot]:
    layers = max(len(stack.layers) for stack in spec.stacks.values())
    experts = max(layer.ffn.experts.count if layer.ffn.experts else 1 for layer in spec.layers)
    slots = {name: Slot((name,), (name,)) for name in shapes}
    for entry in layout.entries:
        how = entry.source
        pairs = [pair for pair in entry.expand(layers, experts) if all(name in shapes for name in pair[0])]
        for parameters, sources in pairs:
            expert = int(parameters[0].split(".")[-3]) if entry.stacks_experts else None
            slot = Slot(parameters, sources, how.transpose, how.by_head, how.plus, how.absent, expert)
            # So that one layout can read experts both apart and stacked.
            is_mapped = slots[parameters[0]].sources != parameters[:1]
            if expert is None or not is_mapped or tensors.keys() & slot.names(layout):
                slots |= dict.fromkeys(parameters, slot)
        if entry.place and not pairs:
            modules = dict.fromkeys(_pattern(name).rpartition(".")[0] for name in shapes)
            cause = f"this spec has no parameter `{entry.destination}`"
            remedy = (
                f"blockc's name goes left and the checkpoint's right; {suggest(entry.destination, modules)}"
            )
            module = re.sub(r"\.(weight|bias)$", "", entry.destination)
            if module in _SWITCHES and module not in modules:
                remedy = f"the spec has it only with {_SWITCHES[module]}"
            problems.append(Problem(cause, remedy, entry.place))
    return slots


def _pattern(name: str) -> str:
    return re.sub(r"\.\d+\.", ".{e}.", re.sub(r"\.\d+\.", ".{i}.", name, count=1), count=1)


def _ignored(name: str, layout: Layout) -> bool:
    patterns = [unwrapped(prefix + pattern) for pattern in layout.ignore for prefix in ("", *layout.prefixes)]
    spellings = name, _pattern(name)
    return any(
        fnmatchcase(each, pattern + inside)
        for each in spellings
        for pattern in patterns
        for inside in ("", ".*")
    )


def _describe(missing: list[Slot], surplus: list[str], misshapen: list[str], layout: Layout) -> list[Problem]:
    problems = []
    if missing:
        lines = [
            slot.sources[0] + ("" if slot.sources == slot.parameters else f"  (for {slot.parameters[0]})")
            for slot in missing
        ]
        if all(slot.parameters[0].endswith(".bias") for slot in missing):
            remedy = "if the model has no such biases, set `bias: false` under `norm`, `attention` or `ffn`"
        else:
            remedy = "check `layers` and the spec's sections, or map your own names in `weights.layout`"
        problems.append(
            Problem(f"tensors missing from the checkpoint (layout: {layout.name}){_indented(lines)}", remedy)
        )
    if surplus:
        remedy = (
            "describe them in the spec (`layers`, `final_norm`, `embeddings`, `bias`) and map them, "
            "or list them under `weights.layout.ignore`"
        )
        problems.append(
            Problem(f"tensors in the checkpoint that the spec does not use{_indented(surplus)}", remedy)
        )
    if misshapen:
        remedy = "check `width`, `kv_heads`, `head_size`, the feed-forward size and the table sizes"
        problems.append(Problem(f"tensors of the wrong shape or type{_indented(misshapen)}", remedy))
    return problems


def _indented(lines: Iterable[str]) -> str:
    """One line per tensor. A fault that repeats across layers is given once, with the other layers."""
    groups: dict[str, list[tuple[str, str]]] = {}
    for line in lines:
        found = re.search(r"\.(\d+)\.", line)
        index = found[1] if found else ""
        groups.setdefault(line.replace(f".{index}.", ".{i}."), []).append((index, line))
    shown = [
        line + (f"; likewise in layers {listing((index for index, _ in others), 8)}" if others else "")
        for (_, line), *others in groups.values()
    ]
    rest = [f"and {len(shown) - _MOST_NAMES} more"] if len(shown) > _MOST_NAMES else []
    return ":" + "".join(f"\n       {line}" for line in shown[:_MOST_NAMES] + rest)

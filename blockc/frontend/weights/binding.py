"""Applies a layout to a checkpoint. Every parameter must be filled, and every tensor used or ignored."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from blockc.errors import InputError, Problem, suggest
from blockc.frontend.weights.checkpoint import unwrapped
from blockc.frontend.weights.layout import Layout, read_layout, shipped_layouts
from blockc.frontend.weights.mismatches import describe, indented
from blockc.frontend.weights.slots import Slot
from blockc.frontend.weights.tensors import Filled, Stored, Weight
from blockc.spec import Spec, parameter_shapes
from blockc.spec.parameters import Shapes, ties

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
    "embeddings.projection": "`embeddings.width`",
    "embeddings.registers": "`patches.registers`",
    "layers.{i}.attention.layer_scale": "`block.layer_scale: true`",
    "layers.{i}.ffn.layer_scale": "`block.layer_scale: true`",
    "layers.{i}.attention.relative_bias": "`block.attention.relative_bias`",
    "head.dense": "`head.dense`",
    "head.output": "a `head` that gives logits",
}


@dataclass
class Binding:
    layout: Layout
    slots: dict[str, Slot] = field(default_factory=dict)
    """Keyed by parameter name."""
    weights: dict[str, Weight] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    ignored: list[str] = field(default_factory=list)
    """The learned tensors that are left out only by the user's own `ignore` patterns."""
    problems: list[Problem] = field(default_factory=list)


Excused = Callable[[Slot, Layout], bool]
"""Whether a slot gets its values elsewhere, so that the checkpoint may lack them."""


def bind(spec: Spec, layout: Layout, tensors: Mapping[str, Stored], excused: Excused) -> Binding:
    shapes = parameter_shapes(spec)
    # A model that was fine-tuned from the layout's checkpoint is saved under blockc's own names.
    if tensors.keys() == shapes.keys() and _source_names(layout).isdisjoint(tensors):
        layout = _OWN_NAMES
    layout = layout.for_head(spec.head.kind if spec.head else None)
    binding = Binding(layout)
    slots = binding.slots = _slots(layout, spec, shapes, tensors, binding.problems)
    missing: list[Slot] = []
    misshapen: list[str] = []
    for slot in dict.fromkeys(slots.values()):
        if found := [name for name in slot.names(layout) if name in tensors]:
            name, *others = dict.fromkeys(found)
            binding.used.update([name, *(other for other in others if _same(tensors[other], tensors[name]))])
            parts = slot.read(name, tensors[name], spec, shapes)
            if not isinstance(parts, str):
                binding.weights |= {part: weight for part, weight in parts.items() if slots[part] == slot}
            elif not excused(slot, layout):
                misshapen.append(parts)
        elif slot.absent is not None:
            binding.weights |= {part: Filled(shapes[part], slot.absent) for part in slot.parameters}
        elif not excused(slot, layout):
            missing.append(slot)
    for name, original in ties(spec).items():
        if _tie(binding, name, original):
            missing = [slot for slot in missing if slot.parameters not in ((name,), (original,))]
        else:
            missing = [slot for slot in missing if slot.parameters != (name,)]
    unused = [x for x in tensors if x not in binding.used and not _ignored(x, layout.shipped_ignore, layout)]
    surplus = [name for name in unused if not _ignored(name, layout.ignore, layout)]
    binding.ignored = [name for name in unused if name not in surplus and not tensors[name].is_index]
    binding.problems += describe(missing, surplus, misshapen, layout)
    return binding


def _tie(binding: Binding, name: str, original: str) -> bool:
    """Whether the checkpoint holds either of two tied parameters. If both are there, they must agree."""
    held = [binding.weights[each] for each in (original, name) if each in binding.weights]
    if len(set(held)) > 1 and not held[0].load().equal(held[1].load()):
        cause = f"the spec ties `{name}` to `{original}`, and the checkpoint holds two different matrices"
        key = (
            "`relative_bias.shared`"
            if "layers." in name
            else "`head.tied`, or `tie_word_embeddings` before an import,"
        )
        remedy = f"set {key} to false"
        binding.problems.append(Problem(cause, remedy))
    if held:
        binding.weights[name] = binding.weights[original] = held[0]
    return bool(held)


def _source_names(layout: Layout) -> set[str]:
    return {name for entry in layout.entries for _, names in entry.expand(layers=1) for name in names}


def _same(first: Stored, second: Stored) -> bool:
    """Some checkpoints hold one tensor under two of its names."""
    return first.shape == second.shape and first.load().equal(second.load())


def bind_any(spec: Spec, tensors: Mapping[str, Stored], excused: Excused) -> Binding:
    """Try blockc's own names and some shipped layouts, and keep the first that uses the most tensors."""
    shipped = [read_layout(shipped_layouts()[name]) for name in _RECOGNISED_BY_NAMES]
    bindings = (bind(spec, layout, tensors, excused) for layout in (_OWN_NAMES, *shipped))
    best = max(bindings, key=lambda binding: len(binding.used))
    if best.used:
        return best
    cause = f"no shipped layout fits the checkpoint's names{indented(tensors)}"
    for layout in shipped:
        known = {name for name in _source_names(layout) if ".0." in name}
        prefixes = (name.removesuffix(end) for name in tensors for end in known if name.endswith(f".{end}"))
        if prefix := next(prefixes, None):
            remedy = f"write `layout: {{base: {layout.name}, prefix: {prefix}}}` under `weights`"
            raise InputError(cause, remedy)
    remedy = "map them to blockc's names in `weights.layout.map`, or let `blockc import` write the spec"
    raise InputError(cause, remedy)


def _slots(
    layout: Layout, spec: Spec, shapes: Shapes, tensors: Mapping[str, Stored], problems: list[Problem]
) -> dict[str, Slot]:
    experts = max(layer.ffn.experts.count if layer.ffn.experts else 1 for layer in spec.layers)
    slots = {name: Slot((name,), (name,)) for name in shapes}
    for entry in layout.entries:
        how = entry.source
        pairs = [pair for pair in entry.expand(spec.depth, experts) if shapes.keys() >= set(pair[0])]
        for parameters, sources in pairs:
            expert = int(parameters[0].split(".")[-3]) if entry.stacks_experts else None
            slot = Slot(parameters, sources, how.transpose, how.by_head, how.plus, how.absent, expert)
            # A layout may map experts both apart and stacked. The stacked form wins only if present.
            is_mapped = slots[parameters[0]].sources != parameters[:1]
            if expert is None or not is_mapped or tensors.keys() & slot.names(layout):
                slots |= dict.fromkeys(parameters, slot)
        if entry.place and not pairs:
            modules = dict.fromkeys(_pattern(name).rpartition(".")[0] for name in shapes)
            cause = f"this spec has no parameter `{entry.destination}`"
            hint = suggest(entry.destination, modules)
            remedy = f"blockc's name goes left and the checkpoint's right; {hint}"
            module = re.sub(r"\.(weight|bias)$", "", entry.destination)
            if module in _SWITCHES and module not in modules:
                remedy = f"the spec has it only with {_SWITCHES[module]}"
            problems.append(Problem(cause, remedy, entry.place))
    return slots


def _pattern(name: str) -> str:
    return re.sub(r"\.\d+\.", ".{e}.", re.sub(r"\.\d+\.", ".{i}.", name, count=1), count=1)


def _ignored(name: str, ignore: tuple[str, ...], layout: Layout) -> bool:
    patterns = [unwrapped(prefix + pattern) for pattern in ignore for prefix in ("", *layout.prefixes)]
    patterns += [f"{pattern}.*" for pattern in patterns]
    return any(fnmatchcase(each, pattern) for each in (name, _pattern(name)) for pattern in patterns)

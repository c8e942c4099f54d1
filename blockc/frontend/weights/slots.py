"""From one checkpoint tensor to the parameters that it holds."""

import re
from dataclasses import dataclass

from blockc.errors import InputError
from blockc.frontend.weights.checkpoint import unwrapped
from blockc.frontend.weights.layout import Layout
from blockc.frontend.weights.tensors import Reshaped, Rows, Shifted, Stored, Transposed, Weight
from blockc.spec import Spec
from blockc.spec.parameters import Shapes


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

    def read(self, name: str, tensor: Stored, spec: Spec, shapes: Shapes) -> dict[str, Weight] | str:
        """The slot's parameters from this tensor, or else the reason why the tensor does not fit."""
        if self.expert is not None:
            experts = spec.layers[int(self.parameters[0].split(".")[1])].ffn.experts
            if not experts or tensor.shape[:1] != (experts.count,):
                return f"{name} is {list(tensor.shape)}, which is not one item for each expert"
            tensor = tensor.item(self.expert)
        wanted = self.shape(shapes)
        flip = self.transpose and len(wanted) == 2
        wanted = wanted[::-1] if flip else wanted
        if not tensor.is_float:
            return f"{name} is {tensor.dtype}, not 16-, 32- or 64-bit floating point"
        if _squeezed(tensor.shape) != _squeezed(wanted):
            return f"{name} is {list(tensor.shape)}, the spec needs {list(wanted)}"
        # Hand-written models keep axes of size 1 for broadcasting, as in a [1, size, width] table.
        weight: Weight = tensor if tensor.shape == wanted else Reshaped(tensor, wanted)
        weight = Transposed(weight) if flip else weight
        return self.split(Shifted(weight, self.plus) if self.plus else weight, spec, shapes)

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        return sum(shapes[part][0] for part in self.parameters), *shapes[self.parameters[0]][1:]

    def split(self, stacked: Weight, spec: Spec, shapes: Shapes) -> dict[str, Weight]:
        groups = _groups(spec, self)
        if len(self.parameters) == 1:
            return {self.parameters[0]: stacked}
        parts: dict[str, Weight] = {}
        start = 0
        for name in self.parameters:
            stop = start + shapes[name][0] // groups
            parts[name] = Rows(stacked, start, stop, groups)
            start = stop
        return parts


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


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]

"""The inputs that a graph's signature accepts, and probes that stay within them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from blockc.bundle.signature import MEMORY, SEQUENCE, Signature
from blockc.errors import InputError
from blockc.spec import Spec
from blockc.spec.model import LearnedPositions, Pool
from blockc.verify.external.interface import POSITIONS, SIDES, Interface
from blockc.verify.input_generator import InputGenerator
from blockc.verify.probes import GAPS, LEFT, LONG_ROWS, RIGHT, make_probes
from blockc.verify.rows import POSITION_IDS, Probe, Row, rows_of, spec_of, with_defaults

_SIDES = {LEFT: "left", GAPS: "anywhere"}


@dataclass(frozen=True)
class InputContract:
    spec: Spec
    signature: Signature
    sides: Sequence[str] = SIDES
    """Where padding may lie. A probe is padded on the first side, unless it tests another side."""
    unmasked: Sequence[str] = ()
    """The axes that cannot hold padding."""
    lengths: dict[str, int] = field(default_factory=dict)
    """The sizes of the axes whose size is fixed."""
    absent: Sequence[str] = ()
    """The spec's optional inputs that the graph lacks."""

    def probes(self) -> list[Probe]:
        exact = {axis: size for axis, size in self.lengths.items() if axis in self.unmasked}
        if not exact:
            return self.fitted(make_probes(self.spec, self.signature))
        rows, memories = (["1" * exact.get(axis, 9)] * 6 for axis in (SEQUENCE, MEMORY))
        return self.fitted(InputGenerator(self.signature, seed=0).make("no padding", rows, memories))

    def uneven_positions(self) -> list[Probe]:
        """Position ids with repeats and jumps, since RoPE gives the same result for any consecutive ids.

        No id exceeds the row's length, as some graphs compute only that many angles.
        """
        length = self.lengths.get(SEQUENCE, min(16, self.signature.max_sequence))
        rows, memories = ["1" * length], ["1" * self.lengths.get(MEMORY, 9)]
        (probe,) = InputGenerator(self.signature, seed=6).make("uneven positions", rows, memories)
        positions = np.arange(length)[None] // 3 * 3
        return self.fitted([replace(probe, inputs={**probe.inputs, POSITION_IDS: positions})])

    def fitted(self, probes: Sequence[Probe]) -> list[Probe]:
        """The probes' rows, laid out as the graph takes them."""
        found = []
        for name, same in groupby(rows_of(probes), key=lambda row: row.probe):
            side = _SIDES.get(name, self.sides[0])
            conformed = [self._conformed(row) for row in same if all(x.size for x in row.inputs.values())]
            if side in self.sides and not (name in _SIDES and SEQUENCE in self.unmasked):
                found += self.batched(self.renamed(name), conformed, side)
        return found

    def accept(self, probe: Probe) -> list[Probe]:
        """A user's inputs, with their padding where it is. A graph with no mask gets the rows alone."""
        rows = rows_of([probe])
        for row in rows:
            for name, conformed in self._conformed(row).inputs.items():
                if not np.array_equal(conformed, row.inputs[name]):
                    raise InputError(
                        f"the graph cannot take the `{name}` of {probe.name}",
                        "it is too long for the graph, holds the padding id, or is no input of the graph",
                    )
            for axis, size in self.lengths.items():
                if axis in self.unmasked and self._length(row, axis) != size:
                    cause = f"the graph takes exactly {size} tokens a row, and {probe.name} has others"
                    raise InputError(cause)
        if SEQUENCE in self.unmasked or not self.signature.masks:
            return self.batched(probe.name, rows, "right")
        real = probe.real[probe.covered(False)]
        steps = np.diff(real.astype(int))
        rises, falls = steps.max(axis=1, initial=0) > 0, steps.min(axis=1, initial=0) < 0
        padded = {"right": falls & ~rises, "left": rises & ~falls, "anywhere": rises & falls}
        sides = [side for side in SIDES if padded[side].any()]
        if unsupported := [side for side in sides if side not in self.sides]:
            raise InputError(
                f"{probe.name} needs `{unsupported[0]}` padding, which the graph's inputs do not promise",
                f"if the graph should take it, add --map 'MASK={self.spec.main_mask}:{unsupported[0]}'",
            )
        if self.lengths or self.unmasked:
            return self.batched(probe.name, rows, (sides or self.sides)[-1])
        size = self.signature.max_batch
        return [
            self._batch(probe.name, rows[at : at + size], real[at : at + size])
            for at in range(0, len(rows), size)
        ]

    def batched(self, name: str, rows: Sequence[Row], side: str) -> list[Probe]:
        """Batches the rows in order. Without a mask, only rows of equal length share a batch."""
        batch = self.signature.max_batch
        probes = []
        for _, same in groupby(rows, key=lambda row: [self._length(row, axis) for axis in self.unmasked]):
            group = list(same)
            probes += [self._batch(name, group[at : at + batch], side) for at in range(0, len(group), batch)]
        return probes

    def renamed(self, name: str) -> str:
        """The probe's name, changed if the probe is not padded as that name says."""
        if SEQUENCE in self.unmasked or self.sides[0] != "right":
            return {RIGHT: "several lengths", LONG_ROWS: "long rows"}.get(name, name)
        return name

    def _length(self, row: Row, axis: str) -> int:
        return len(row.inputs[self.signature.mains[axis]])

    def _padding_id(self, name: str) -> int:
        """A model with offset positions takes the id `offset - 1` for padding."""
        stack = self.spec.encoder if self.spec.encoder and name == self.spec.encoder.main_input else self.spec
        offset = stack.positions.offset if isinstance(stack.positions, LearnedPositions) else 0
        return max(offset - 1, 0) if name.endswith("input_ids") else 0

    def _conformed(self, row: Row) -> Row:
        """The row cut to the graph's fixed lengths, with defaults for absent inputs and no padding id."""
        inputs = {}
        for name, x in with_defaults(row, self.absent, self.signature).inputs.items():
            axes = spec_of(name, self.signature).shape[1:]
            x = x[tuple(slice(self.lengths.get(str(axis))) for axis in axes)]
            padding_id = self._padding_id(name)
            inputs[name] = np.where(x == padding_id, 0, x) if padding_id else np.asarray(x)
        return Row(row.probe, inputs)

    def _batch(self, name: str, rows: Sequence[Row], side: str | np.ndarray) -> Probe:
        """`side` says where the padding lies, or is the mask of the real tokens."""
        signature = self.signature
        inputs: dict[str, np.ndarray] = {}
        for axis, mask in signature.masks.items():
            counts = np.array([self._length(row, axis) for row in rows])[:, None]
            size = self.lengths.get(axis) or int(counts.max())
            columns = np.arange(size)
            spread = (columns + 1) * counts // size > columns * counts // size
            usual = {"right": columns < counts, "left": columns >= size - counts, "anywhere": spread}
            own = side if axis == SEQUENCE else "right"
            inputs[mask] = (usual[own] if isinstance(own, str) else own).astype(np.int64)
        for key in rows[0].inputs:
            spec = spec_of(key, signature)
            masks = [inputs[signature.masks[str(axis)]] for axis in spec.shape[1:] if axis in signature.masks]
            shape = len(rows), *(mask.shape[1] for mask in masks), *rows[0].inputs[key].shape[len(masks) :]
            inputs[key] = np.full(shape, self._padding_id(key) if spec.below else 0.5, spec.dtype)
            if spec.dtype == "float32":
                inputs[key][..., ::2] = -1
            for at, row in enumerate(rows):
                inputs[key][(at, *np.ix_(*(mask[at] == 1 for mask in masks)))] = row.inputs[key]
        return Probe(name, inputs, signature)


def contract_of(interface: Interface, spec: Spec) -> InputContract:
    signature, inputs = interface.signature, interface.inputs
    sizes = {axis: inputs[main].size(1) for axis, main in signature.mains.items()}
    if interface.caches and sizes.get(SEQUENCE) == 1:
        del sizes[SEQUENCE]  # the graph decodes one token at a time
    lengths = {axis: size for axis, size in sizes.items() if size}
    for axis, size in lengths.items():
        if size > signature.limit(axis):
            cause = f"the graph takes {size} tokens, and the spec at most {signature.limit(axis)}"
            raise InputError(cause, f"raise `limits.{axis}`")
    unmasked = [axis for axis, mask in signature.masks.items() if mask not in inputs]
    absent = [
        name for name in signature.inputs if name not in inputs and name not in signature.masks.values()
    ]
    return InputContract(spec, signature, _sides(interface, spec), unmasked, lengths, absent)


def _sides(interface: Interface, spec: Spec) -> list[str]:
    """Padding on the left shifts a row's positions, so the graph must take `position_ids` to allow it."""
    mask, positions = interface.inputs.get(spec.main_mask), interface.inputs.get(POSITIONS)
    if mask is None or mask.form == "lengths":
        return ["right"]
    if stated := [side for side in SIDES if side in mask.options]:
        return list(SIDES) if "anywhere" in stated else stated
    is_by_row = positions and len(positions.shape) == 2 and positions.shape[0] == mask.shape[0]
    pools_first = spec.head and spec.head.pool is Pool.FIRST and spec.head.result in interface.outputs
    return ["right", "left"] if is_by_row and not pools_first else ["right"]

"""The rows of a model's tables that random probes do not reach: most ids, and late positions.

Each table is compared by value with the graph's constants. A row that differs gets a probe of its own, so
the verdict always comes from running the graph, and a harmless difference passes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np
import onnx_ir as ir

from blockc.bundle.signature import MEMORY, SEQUENCE
from blockc.frontend.weights import Parameters
from blockc.quantization.matrix import Quantized
from blockc.runtime.budget import MANTISSA_BITS
from blockc.spec import Spec
from blockc.spec.model import LearnedPositions, RopeFrequencies
from blockc.verify.external.constants import rope_tables
from blockc.verify.external.file import float32, float_constants
from blockc.verify.external.input_contract import InputContract
from blockc.verify.input_generator import InputGenerator
from blockc.verify.probes import affordable_tokens
from blockc.verify.rows import Probe

_MAX_PROBED_ROWS = 256
_IDS_IN_A_ROW = 16
_ROWS_AT_ONCE = 4096
_TELLING_ANGLE = 0.1
"""In radians: a phase error that no budget hides."""


@dataclass
class Coverage:
    probes: list[Probe] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)
    """What neither values nor probes cover."""


def cover_tables(
    model: ir.Model, contract: InputContract, parameters: Parameters, precision: str, probes: Sequence[Probe]
) -> Coverage:
    """The further probes, and the limits, for the table rows that `probes` do not reach."""
    spec, signature = contract.spec, contract.signature
    tables = _Tables(model, contract, parameters, precision)
    for prefix, stack in spec.stacks.items():
        axis = MEMORY if prefix else SEQUENCE
        if stack.embeddings:
            tables.cover_ids(stack, f"{prefix}embeddings.token.weight", stack.main_input, axis)
            if stack.embeddings.token_types and not prefix and "token_type_ids" not in contract.absent:
                tables.cover_ids(stack, "embeddings.token_type.weight", "token_type_ids", axis)
        if not stack.patches:
            reached = max(int(signature.mask(probe.inputs, axis).sum(axis=1).max()) for probe in probes)
            tables.cover_positions(stack, prefix, axis, reached)
    return tables.coverage


class _Tables:
    def __init__(
        self, model: ir.Model, contract: InputContract, parameters: Parameters, precision: str
    ) -> None:
        self.coverage = Coverage()
        self._constants = [x.const_value for x in float_constants(model) if x.uses() and x.const_value]
        self._parameters = parameters
        self._signature, self._lengths = contract.signature, contract.lengths
        self._tolerance = 4 * 2.0 ** -MANTISSA_BITS[precision]
        self._generator = InputGenerator(contract.signature, seed=5)

    def cover_ids(self, stack: Spec, name: str, ids: str, axis: str) -> None:
        if isinstance(weight := self._parameters[name], Quantized):
            self.coverage.limits.append(f"`{name}` is quantised, so only the loss vouches for its rows")
            return
        scale = stack.embeddings.scale if stack.embeddings else 1
        rows = self._differing_rows(weight.load().numpy(), scales={1, scale})
        if rows is None and weight.shape[0] <= affordable_tokens(stack):
            rows = np.arange(weight.shape[0])
        elif rows is None:
            self.coverage.limits.append(
                f"no constant of the graph holds `{name}`, so only the rows that the probes drew were checked"
            )
            return
        elif len(rows) > _MAX_PROBED_ROWS:
            self.coverage.limits.append(
                f"{len(rows):,} rows of `{name}` differ from the checkpoint's; "
                f"the worst {_MAX_PROBED_ROWS} were run"
            )
            rows = rows[:_MAX_PROBED_ROWS]
        if not len(rows):
            return
        length = min(self._lengths.get(axis, _IDS_IN_A_ROW), self._signature.limit(axis))
        remaining = np.resize(rows, len(rows) + length)
        for probe in self._add_probes(f"rows of `{name}`", axis, length, -(-len(rows) // length)):
            taken, remaining = np.split(remaining, [probe.inputs[ids].size])
            probe.inputs[ids][:] = taken.reshape(-1, length)

    def cover_positions(self, stack: Spec, prefix: str, axis: str, reached: int) -> None:
        """`reached` is the length of the longest row among the existing probes."""
        if (limit := self._lengths.get(axis, self._signature.limit(axis))) <= reached:
            return
        first_faults: dict[str, list[int | None]] = {}
        if isinstance(encoding := stack.positions, LearnedPositions):
            name = f"{prefix}embeddings.position.weight"
            table = self._parameters[name].load().numpy()[encoding.offset :][:limit]
            rows = self._differing_rows(table, offsets={0, encoding.offset})
            first_faults[f"`{name}`"] = [None if rows is None else int(rows[0]) if len(rows) else limit]
        every = {encoding, *(layer.attention.rotary for layer in stack.layers)}
        for rope in (each for each in every if isinstance(each, RopeFrequencies)):
            first_faults.setdefault("the angles", []).append(self._wrong_position(rope, limit))
        for what, faults in first_faults.items():
            if None in faults:
                self.coverage.limits.append(
                    f"positions past {reached:,} were not checked: "
                    f"no constant of the graph holds {what} for them"
                )
            if wrong := [each for each in faults if each is not None and reached <= each < limit]:
                self._add_probes(f"late positions in {what}", axis, min(wrong) + 1, 1)

    def _add_probes(self, name: str, axis: str, length: int, rows: int) -> list[Probe]:
        lengths = {**self._lengths, axis: length}
        patterns, memories = (["1" * lengths.get(each, 3)] * rows for each in (SEQUENCE, MEMORY))
        probes = self._generator.make(name, patterns, memories)
        self.coverage.probes += probes
        return probes

    def _matrices(self, width: int, least_rows: int) -> Iterator[np.ndarray]:
        for constant in self._constants:
            shape = [size for size in constant.shape.numpy() if size > 1]
            shape = [1] * (2 - len(shape)) + shape
            if len(shape) == 2 and shape[1] == width and shape[0] >= least_rows:
                yield constant.numpy().reshape(shape)
            if len(shape) == 2 and shape[0] == width and shape[1] >= least_rows:
                yield constant.numpy().reshape(shape).T

    def _differing_rows(
        self, table: np.ndarray, scales: Iterable[float] = (1,), offsets: Iterable[int] = (0,)
    ) -> np.ndarray | None:
        """The rows that differ in any constant that holds most of the table, worst first.

        Returns None if no constant holds the table.
        """
        worst = None
        sample = slice(None, None, 1 + len(table) // 64)
        for matrix in self._matrices(table.shape[1], len(table)):
            for scale, offset in product(scales, offsets):
                own = matrix[offset:][: len(table)]
                fits = len(own) == len(table)
                if fits and np.median(_errors(own[sample], table[sample], scale)) <= self._tolerance:
                    worst = np.maximum(_errors(own, table, scale), 0 if worst is None else worst)
        if worst is None:
            return None
        return np.argsort(-worst)[: np.count_nonzero(worst > self._tolerance)]

    def _wrong_position(self, rope: RopeFrequencies, limit: int) -> int | None:
        """A position whose angles are plainly wrong, or else `limit`. None if the graph holds no angles."""
        found = list(self._wrong_in_tables(rope, limit))
        frequencies = np.array(rope.frequencies)
        allowed = self._tolerance * frequencies
        drifts = []
        for constant in self._constants:
            if constant.size == len(frequencies):
                error = np.abs(float32(constant).ravel() - frequencies)
                # RoPE scaling keeps the first frequency, and the short probes test that frequency.
                if error[0] <= allowed[0]:
                    drifts.append(float(np.max(np.where(error > allowed, error, 0))))
        if drifts:  # the nearest constant counts, since other layers may have other frequencies
            found.append(min(limit - 1, int(_TELLING_ANGLE / min(drifts))) if min(drifts) else limit)
        return min(found, default=None)

    def _wrong_in_tables(self, rope: RopeFrequencies, limit: int) -> Iterator[int]:
        # An exporter's own angles are fp32, so their error grows with the position.
        allowed = self._tolerance * rope.magnitude + np.arange(limit) * 2.0**-21
        for width in (rope.size // 2, rope.size):
            for matrix in self._matrices(width, limit):
                start = slice(min(limit, 8))
                for at, exact in enumerate(rope_tables(rope, start.stop, width)):
                    if (np.abs(matrix[start].astype(np.float32) - exact).max(axis=1) <= allowed[start]).all():
                        whole = list(rope_tables(rope, limit, width))[at]
                        errors = np.abs(matrix[:limit].astype(np.float32) - whole).max(axis=1)
                        errors = np.nan_to_num(errors, nan=np.inf)
                        yield int(errors.argmax()) if (errors > allowed).any() else limit


@np.errstate(all="ignore")
def _errors(found: np.ndarray, table: np.ndarray, scale: float) -> np.ndarray:
    """Each row's distance from the table's row, relative to that row's norm or the median, if larger."""
    starts = range(0, len(table), _ROWS_AT_ONCE)
    parts = [(found[at : at + _ROWS_AT_ONCE], table[at : at + _ROWS_AT_ONCE]) for at in starts]
    distances = np.concatenate([np.linalg.norm(x.astype(np.float32) / scale - y, axis=1) for x, y in parts])
    sizes = np.concatenate([np.linalg.norm(y, axis=1) for _, y in parts])
    relative = np.where(distances == 0, 0, distances / np.maximum(sizes, np.median(sizes)))
    return np.asarray(np.nan_to_num(relative, nan=np.inf))

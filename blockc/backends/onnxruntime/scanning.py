"""Dense attention on long rows, a block of queries at a time, so that its memory is linear in the length.

ONNX Runtime's `Attention` on a CPU holds the scores of all pairs at once: 12.9 GB for 12 heads and 16,384
tokens. A `Scan` gives it one block after another. A batch of short rows is a single block.
"""

from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from blockc.ir import ops
from blockc.onnx.attention.blocks import tiles
from blockc.onnx.attention.heads import rotated
from blockc.onnx.attention.layouts import Attached, BatchLayout
from blockc.onnx.attention.pattern import OnRows
from blockc.onnx.builder import INT64, Value
from blockc.onnx.rules import Lowering, rule

_QUERIES_IN_A_BLOCK = 512
# Below this limit the scores are no larger than a few other activations.
_LONG_ROW = 1024


class QueryBlock(OnRows[BatchLayout]):
    """Inside the scan: one block of each row's queries, and all its keys."""

    def __init__(self, rows: BatchLayout, keys: BatchLayout, slots: Value) -> None:
        """`slots` is [batch, queries]. Past its end, a row repeats its last token."""
        super().__init__(rows)
        self._slots = slots
        self.flat_lengths = keys.flat_lengths
        self._real_keys, self._columns, self._starts = keys.real_keys, keys.columns, rows.starts

    def to_rows(self, x: Value, width: int) -> Value:
        return self.emit("Gather", x, self._slots)

    def to_keys(self, x: Value, width: int) -> Value:
        """They were laid out before the scan."""
        return x

    def from_rows(self, x: Value, width: int) -> Value:
        return x

    def attention_mask(self, causal: bool, window: int | None) -> Value:
        emit = self.emit
        if causal:
            return emit("GreaterOrEqual", self.distances, 0)
        return emit("Expand", self._real_keys, emit("Shape", self._queries))

    @cached_property
    def distances(self) -> Value:
        return self.emit("Sub", self._queries, self._columns)

    @cached_property
    def _queries(self) -> Value:
        """[batch, 1, queries, 1]: their positions."""
        return self.emit("Unsqueeze", self.emit("Sub", self._slots, self._starts), [1, 3])


def is_dense_and_long(op: ops.Attention) -> bool:
    is_dense = (op.sees_its_row or op.keys is ops.Keys.MEMORY) and not op.window
    return is_dense and not op.cache and op.longest > _LONG_ROW


@rule(when=is_dense_and_long, note=f"{_QUERIES_IN_A_BLOCK} queries at a time")
def scanned_attention(
    to: Lowering, op: ops.Attention, layout: BatchLayout | Attached, *projections: Value
) -> Value:
    emit = to.emit
    rows, keys = (layout.rows, layout.extra) if isinstance(layout, Attached) else [layout] * 2
    assert isinstance(rows, BatchLayout)
    parts = rotated(to, op, rows, projections)
    if len(parts) == 1:
        parts = emit.node("Split", parts[0], list(op.widths), axis=1, outputs=3)
    key, value = map(keys.to_rows, parts[1:], op.widths[1:])
    query_slots, result_rows = rows.once(QueryBlock, lambda: _indices(rows))

    slots = ir.val(emit.unique("slots"), INT64)
    block = QueryBlock(rows, keys, slots)
    # Lengths are enough for a two-sided kernel. Any other gets the block's mask.
    needs_mask = op.causal or op.slopes or op.softcap
    inner = replace(op, rotate=None, longest=0, keys=ops.Keys.CHOSEN if needs_mask else ops.Keys.OWN)
    with emit.subgraph([slots]) as body:
        body.outputs.append(to.lower(inner, block, parts[0], key, value))
    blocks = emit("Scan", query_slots, body=body, num_scan_inputs=1)
    blocks.dtype = emit.dtype

    mixed = emit("Gather", emit("Reshape", blocks, [-1, op.widths[0]]), result_rows)
    if keys is rows:
        return mixed
    has_memory = emit("Gather", emit("Greater", keys.counts, 0), rows.owners())
    return emit("Where", has_memory, mixed, 0.0)


def _indices(rows: BatchLayout) -> tuple[Value, Value]:
    """The queries' slots as [blocks, batch, queries], and where each slot is among them."""
    emit = rows.emit
    firsts, size = tiles(emit, rows.row_length, _QUERIES_IN_A_BLOCK)
    positions = emit("Add", emit("Reshape", firsts, [-1, 1, 1]), emit("Range", 0, size, 1))
    slots = emit("Add", rows.starts, emit("Min", positions, emit("Sub", rows.lengths, 1)))
    own = rows.positions()
    group = emit("Add", emit("Mul", emit("Div", own, size), emit("Size", rows.lengths)), rows.owners())
    return slots, emit("Add", emit("Mul", group, size), emit("Mod", own, size))

"""Dense attention on long rows, a block of queries at a time, so that its memory is linear in the length.

ONNX Runtime's `Attention` on a CPU holds the scores of all pairs at once: 12.9 GB for 12 heads and 16,384
tokens. A `Scan` gives it one block after another. A batch of short rows is a single block.
"""

from dataclasses import replace

import onnx_ir as ir

from blockc.ir import ops
from blockc.onnx.attention.base import NEED_NO_MASK, OnRows
from blockc.onnx.attention.blocks import tiles
from blockc.onnx.attention.heads import rotated, separate
from blockc.onnx.attention.layouts import Attached, PackedLayout
from blockc.onnx.builder import INT64, Value
from blockc.onnx.rules import DELEGATES, Lowering, rule

_QUERIES_IN_A_BLOCK = 512
# Below this limit the scores are no larger than a few other activations.
_LONG_ROW = 1024


class QueryBlock(OnRows[PackedLayout]):
    """Inside the scan: one block of each row's queries, and all that row's keys."""

    def __init__(self, rows: PackedLayout, keys: PackedLayout, tokens: Value) -> None:
        """`tokens` is [batch, queries]. Past its end, a row repeats its last token."""
        super().__init__(rows)
        self._tokens = tokens
        self._real_keys = keys.real_keys
        self._queries = self.emit.Unsqueeze(self.emit.Sub(tokens, rows.starts), [1, 3])
        self.distances = self.emit.Sub(self._queries, keys.columns)
        self.flat_lengths = keys.flat_lengths

    def to_rows(self, x: Value, width: int) -> Value:
        return self.emit.Gather(x, self._tokens)

    def to_keys(self, x: Value, width: int) -> Value:
        return x  # they were laid out before the scan

    def from_rows(self, x: Value, width: int) -> Value:
        return x

    def attention_mask(self, causal: bool, window: int | None) -> Value:
        if causal:
            return self.emit.GreaterOrEqual(self.distances, 0)
        return self.emit.Expand(self._real_keys, self.emit.Shape(self._queries))


def is_dense_and_long(op: ops.Attention) -> bool:
    return op.pattern in (None, ops.Cross()) and not (op.window or op.cached) and op.max_length > _LONG_ROW


@rule(supports=DELEGATES, when=is_dense_and_long, note=f"{_QUERIES_IN_A_BLOCK} queries at a time")
def scanned_attention(to: Lowering, op: ops.Attention, layout: PackedLayout | Attached, *qkv: Value) -> Value:
    emit = to.emit
    rows, keys = (layout.rows, layout.extra) if isinstance(layout, Attached) else (layout, layout)
    assert isinstance(rows, PackedLayout)
    query, *others = separate(emit, op, rotated(to, op, rows, qkv))
    key, value = map(keys.to_rows, others, op.widths[1:])
    query_tokens, result_rows = rows.once(QueryBlock, lambda: _indices(rows))

    # The keys' lengths are enough for plain two-sided attention. Any other kind gets the block's mask.
    needs_mask = op.features - NEED_NO_MASK - {ops.Feature.CROSS}
    inner = replace(op, rope=None, max_length=0, pattern=ops.Prepared() if needs_mask else None)
    tokens = ir.val(emit.unique("tokens"), INT64)
    with emit.subgraph([tokens]) as body:
        body.outputs.append(to.lower(inner, QueryBlock(rows, keys, tokens), query, key, value))
    blocks = emit.Scan(query_tokens, body=body, num_scan_inputs=1)
    blocks.dtype = emit.dtype

    mixed = emit.Gather(emit.Reshape(blocks, [-1, op.widths[0]]), result_rows)
    if keys is rows:
        return mixed
    has_memory = emit.Gather(emit.Greater(keys.counts, 0), rows.owners)
    return emit.Where(has_memory, mixed, 0.0)


def _indices(rows: PackedLayout) -> tuple[Value, Value]:
    """The queries' tokens as [blocks, batch, queries], and where each token is among them."""
    emit = rows.emit
    firsts, size = tiles(emit, rows.row_length, _QUERIES_IN_A_BLOCK)
    positions = emit.Add(emit.Reshape(firsts, [-1, 1, 1]), emit.arange(size))
    tokens = emit.Add(rows.starts, emit.Min(positions, emit.Sub(rows.lengths, 1)))
    group = emit.Add(emit.Mul(emit.Div(rows.positions, size), emit.Size(rows.lengths)), rows.owners)
    return tokens, emit.Add(emit.Mul(group, size), emit.Mod(rows.positions, size))

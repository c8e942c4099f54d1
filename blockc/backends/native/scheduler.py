"""From an entry's IR to a list of kernels. There is one method for each operator."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import singledispatchmethod
from typing import Any

from blockc.backends.native.codegen.language import BF16, F32, I64, Type
from blockc.backends.native.fusion import Axis, Fuser, Matrix, elementwise, stored
from blockc.backends.native.kernels import attention, experts, keys, rows
from blockc.backends.native.kernels import expressions as ex
from blockc.backends.native.kernels.arithmetic import ByToken, Floats
from blockc.backends.native.kernels.base import Buffer, Size
from blockc.backends.native.kernels.layout import Layout, LayOutPacked, LayOutStep
from blockc.backends.native.operands import Operands, Precision
from blockc.backends.native.ports import CachePort, Port
from blockc.backends.native.schedule import ScheduleBuilder
from blockc.backends.native.ungrouping import ungrouped
from blockc.backends.native.weights import WeightFile
from blockc.bundle.signature import BATCH, SEQUENCE
from blockc.errors import CompilerBug
from blockc.ir import Graph, Node, ops

# A pattern that has no `Feature` goes by the name of its class.
_ATTENTION_FEATURES = set(ops.Feature) - {ops.Feature.PREPARED, ops.Feature.DISENTANGLED} | {
    ops.Masked.__name__
}
_TYPES = {ops.Element.FLOAT: F32, ops.Element.INDEX: I64}


@dataclass(frozen=True)
class _Tokens:
    """A token layout, with whatever a pattern of attention has attached."""

    layout: Layout
    axis: Axis
    sources: str = ""
    attached: Any = None


class Scheduler:
    def __init__(
        self,
        graph: Graph,
        schedule: ScheduleBuilder,
        file: WeightFile,
        precision: Precision,
        traced: Collection[str],
    ) -> None:
        """`traced` names inner values that become further outputs."""
        self.sizes: dict[int | str, Size] = defaultdict(schedule.size)
        """By axis."""
        self.inputs: dict[str, Port] = {}
        self.outputs: dict[str, Port] = {}
        self.caches: dict[str, CachePort] = {}
        self._schedule = schedule
        self._precision = precision
        self._operands = Operands(schedule, file, precision)
        self._fuser = Fuser(schedule, self._operands)
        graph = replace(graph, nodes=tuple(ungrouped(graph.nodes)))
        self._types = graph.verify()
        self._results = {*graph.outputs, *traced}
        self._users: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.inputs:
                self._users[name].append(node)
        self._values: dict[str, Any] = {}
        for node in graph.nodes:
            self._node = node
            self._fuser.scope = str(node.scope)
            results = self._lower(node.op, *node.inputs)
            for name, x in zip(
                node.outputs, results if isinstance(results, tuple) else [results], strict=False
            ):
                self._define(name, x)

    def _define(self, name: str, x: Any) -> None:
        self._values[name] = x
        if not isinstance(x, Matrix):
            return
        if name in self._results:
            port = self.outputs[name] = self._port(name)
            self._fuser.compute(replace(x) if isinstance(x.expression, ex.Read) else x, port.buffer)
        elif len(self._users[name]) > 1:
            self._fuser.buffer(x)

    def _axis(self, name: int | str) -> Axis:
        return Axis(self.sizes[name], self.sizes[name])

    def _port(self, name: str) -> Port:
        kind = self._types[name]
        width = math.prod(size for size in kind.shape[1:] if isinstance(size, int))
        for axis in filter(lambda axis: isinstance(axis, str), kind.shape):
            self._axis(axis)
        return Port(self._schedule.external(_TYPES[kind.element], width), kind.shape)

    def _matrix(self, name: str) -> Matrix:
        if name not in self._values:
            port = self.inputs[name] = self._port(name)
            self._values[name] = stored(port.buffer, self._axis(port.shape[0]))
        found: Matrix = self._values[name]
        return found

    def _buffer(self, name: str) -> Buffer:
        return self._fuser.buffer(self._matrix(name))

    def _reads_bf16(self, op: ops.Op) -> bool:
        """Whether the operator rounds its input at least as coarsely."""
        if isinstance(op, ops.Attention):
            return self._attention_arithmetic(op).pairs and not op.rope
        if not isinstance(op, ops.Linear):
            return False
        arithmetic = self._operands.arithmetic(op.weight)
        if isinstance(arithmetic, Floats):
            return arithmetic.pairs and op.weight.shape[1] % 2 == 0
        return isinstance(arithmetic, ByToken)

    def _result_type(self) -> Type:
        """A value that all its users would round is written in bf16, which halves its traffic."""
        name = self._node.outputs[0]
        users = self._users[name]
        is_narrow = users and name not in self._results and all(self._reads_bf16(node.op) for node in users)
        return BF16 if is_narrow else F32

    def _elementwise(self, expression: ex.Expression, *operands: Matrix) -> Matrix:
        return replace(elementwise(expression, *operands), type=self._result_type())

    def _lookup(self, source: str, indices: Buffer, axis: Axis) -> Matrix:
        x = self._matrix(source)
        assert x.axis != axis, "stages over one axis run together, so none may read another row"
        found = ex.Lookup(ex.Read(self._fuser.buffer(x)), indices, x.axis.count)
        return Matrix(found, axis, x.width, x.type)

    @singledispatchmethod
    def _lower(self, op: ops.Op, *inputs: str) -> Any:
        raise CompilerBug(f"`native` has no kernel for {type(op).__name__}")

    # Token layouts

    def _new_layout(self, longest: Size) -> tuple[Layout, Axis]:
        batch, tokens = self._axis(BATCH), self._axis(self._types[self._node.outputs[0]].shape[0])
        by_row = (self._fuser.new(batch, 1, I64) for _ in range(3))
        by_token = (self._fuser.new(tokens, 1, I64) for _ in range(2))
        return Layout(batch.count, tokens.count, longest, *by_row, *by_token), tokens

    @_lower.register
    def _(self, op: ops.PackedLayout, *inputs: str) -> _Tokens:
        starts, counts, _, _, sources, _ = inputs
        layout, axis = self._new_layout(self._schedule.size())
        self._schedule.add(
            self._fuser.scope, LayOutPacked(self._buffer(starts), self._buffer(counts), layout)
        )
        return _Tokens(layout, axis, sources)

    @_lower.register
    def _(self, op: ops.DecodeLayout, tokens: str, past_lengths: str) -> _Tokens:
        layout, axis = self._new_layout(self.sizes[SEQUENCE])
        self._schedule.add(self._fuser.scope, LayOutStep(self._buffer(past_lengths), layout))
        return _Tokens(layout, axis)

    @_lower.register
    def _(self, op: ops.Attach, layout: str, extra: str) -> _Tokens:
        is_layout = self._types[extra].element is ops.Element.LAYOUT
        tokens: _Tokens = self._values[layout]
        return replace(tokens, attached=self._values[extra].layout if is_layout else self._buffer(extra))

    @_lower.register
    def _(self, op: ops.Pack, x: str, layout: str) -> Matrix:
        """What is still packed here has no padding: a step's tokens, or an image's patches."""
        return replace(self._matrix(x), axis=self._values[layout].axis)

    @_lower.register
    def _(self, op: ops.Positions, layout: str) -> Matrix:
        tokens = self._values[layout]
        return stored(tokens.layout.positions, tokens.axis)

    @_lower.register
    def _(self, op: ops.RowsToTokens, ids: str, layout: str) -> Matrix:
        tokens = self._values[layout]
        return self._lookup(ids, tokens.layout.owners, tokens.axis)

    @_lower.register
    def _(self, op: ops.Select, x: str, chosen: str) -> Matrix:
        return self._lookup(x, self._buffer(chosen), self._matrix(chosen).axis)

    # Inputs and outputs

    @_lower.register
    def _(self, op: ops.Input | ops.Output | ops.CheckIds, x: str, *ids: str) -> Matrix:
        """`Lookup` checks every id itself."""
        return replace(self._matrix(x))

    @_lower.register
    def _(self, op: ops.Embedding, ids: str) -> Matrix:
        count, width = op.table.shape
        found = ex.Lookup(self._operands.table(op.table), self._buffer(ids), self._schedule.size(count))
        return Matrix(found, self._matrix(ids).axis, width)

    @_lower.register
    def _(self, op: ops.Patches, pixels: str) -> Matrix:
        (pack,) = self._users[self._node.outputs[0]]
        tokens = self._values[pack.inputs[1]]
        layout = tokens.layout
        self._matrix(tokens.sources)  # no other input says how many tokens the call has
        width, inputs = op.projection.weight.shape
        shape = tuple(map(int, self._types[pixels].shape[1:]))
        leading = op.leading.shape[0] if op.leading else 0
        places = leading, layout.owners, layout.positions
        patchify = rows.Patchify(
            self._buffer(pixels), shape, op.size, *places, self._fuser.new(tokens.axis, inputs)
        )
        x = self._fuser.linear(op.projection, self._fuser.stage(tokens.axis, patchify))
        if not leading:
            return x
        table = self._operands.rows(op.leading, leading, width)
        return elementwise(ex.AfterLeading(layout.positions, table, leading, x.expression), x)

    @_lower.register
    def _(self, op: ops.ConcatIds, *ids: str) -> Matrix:
        parts = list(map(self._matrix, ids))
        result = self._fuser.new(parts[0].axis, sum(part.width for part in parts))
        start = 0
        for part in parts:
            self._fuser.stage(
                part.axis, rows.Map(ex.AsFloat(part.expression), result.columns(start, part.width))
            )
            start += part.width
        return stored(result, parts[0].axis)

    # Work on each token by itself

    @_lower.register
    def _(self, op: ops.Linear, x: str) -> Matrix:
        return replace(self._fuser.linear(op, self._matrix(x)), type=self._result_type())

    def _activated(self, op: ops.Activate, x: Matrix) -> Matrix:
        return elementwise(ex.Activate(x.expression, op.kind, self._precision.is_coarse), x)

    @_lower.register
    def _(self, op: ops.Activate, x: str) -> Matrix:
        return replace(self._activated(op, self._matrix(x)), type=self._result_type())

    @_lower.register
    def _(self, op: ops.Add | ops.Multiply, *inputs: str) -> Matrix:
        x, y = map(self._matrix, inputs)
        combine = ex.Add if isinstance(op, ops.Add) else ex.Multiply
        return self._elementwise(combine(x.expression, y.expression), x, y)

    @_lower.register
    def _(self, op: ops.Scale, name: str) -> Matrix:
        x = self._matrix(name)
        return self._elementwise(ex.Multiply(x.expression, ex.Constant(op.factor)), x)

    @_lower.register
    def _(self, op: ops.ScaleChannels, name: str) -> Matrix:
        x = self._matrix(name)
        return self._elementwise(
            ex.Multiply(x.expression, ex.Read(self._operands.vector(op.gain, x.width))), x
        )

    @_lower.register
    def _(self, op: ops.Log1pRelu, name: str) -> Matrix:
        x = self._matrix(name)
        return self._elementwise(ex.Log1pRelu(x.expression), x)

    @_lower.register
    def _(self, op: ops.Truncate, name: str) -> Matrix:
        return stored(self._buffer(name).columns(0, op.size), self._matrix(name).axis)

    @_lower.register
    def _(self, op: ops.SoftCap, name: str) -> Matrix:
        x = self._matrix(name)
        return self._elementwise(ex.SoftCap(x.expression, op.cap), x)

    @_lower.register
    def _(self, op: ops.Norm | ops.HeadNorm, name: str) -> Matrix:
        norm = op.norm if isinstance(op, ops.HeadNorm) else op
        x = self._matrix(name)
        (size,) = norm.gain.shape
        gain = self._operands.vector(norm.gain, size)
        bias = self._operands.vector(norm.bias, size) if norm.bias else None
        result = self._fuser.new(x.axis, x.width, self._result_type())
        return self._fuser.stage(
            x.axis, rows.Norm(self._buffer(name), norm.kind, norm.eps, gain, bias, result)
        )

    @_lower.register
    def _(self, op: ops.L2Normalize, name: str) -> Matrix:
        x = self._matrix(name)
        return self._fuser.stage(
            x.axis, rows.L2Normalize(self._buffer(name), self._fuser.new(x.axis, x.width))
        )

    @_lower.register
    def _(self, op: ops.MoE, name: str) -> tuple[Matrix, Matrix]:
        fuser, schedule = self._fuser, self._schedule
        x = self._matrix(name)
        if not 1 <= op.top_k <= len(op.experts):
            raise ValueError(f"{op.top_k} of {len(op.experts)} experts cannot be chosen")
        scores = fuser.buffer(fuser.linear(op.router, x, exact=True))
        shares, chosen = fuser.new(x.axis, op.top_k), fuser.new(x.axis, op.top_k, I64)
        fuser.stage(x.axis, experts.Route(scores, op.renormalize, shares, chosen))
        result = fuser.buffer(Matrix(ex.Constant(0.0), x.axis, x.width))
        for number, mlp in enumerate(op.experts):
            axis = Axis(schedule.size(), x.axis.bound)
            tokens, own_shares = fuser.new(axis, 1, I64), fuser.new(axis, 1)
            dispatch = experts.Dispatch(
                chosen, shares, x.axis.count, schedule.size(number), axis.count, tokens, own_shares
            )
            schedule.add(fuser.scope, dispatch)
            own = self._lookup(name, tokens, axis)
            hidden = self._activated(mlp.activate, fuser.linear(mlp.gate or mlp.up, own))
            if mlp.gate:
                hidden = elementwise(
                    ex.Multiply(hidden.expression, fuser.linear(mlp.up, own).expression), hidden
                )
            hidden.type = BF16 if self._reads_bf16(mlp.down) else F32
            update = fuser.buffer(fuser.linear(mlp.down, hidden))
            fuser.stage(axis, experts.Combine(update, tokens, own_shares, result))
        return stored(result, x.axis), stored(chosen, x.axis)

    # Work across a row's tokens

    @_lower.register
    def _(self, op: ops.FindToken, ids: str, layout: str) -> Matrix:
        tokens, batch = self._values[layout].layout, self._axis(BATCH)
        result = self._fuser.new(batch, 1, I64)
        return self._fuser.stage(
            batch, rows.FindToken(self._buffer(ids), op.id, tokens.starts, tokens.ends, result)
        )

    @_lower.register
    def _(self, op: ops.Pool, name: str, layout: str, skips: str | None = None) -> Matrix:
        x, tokens, batch = self._buffer(name), self._values[layout].layout, self._axis(BATCH)
        span = tokens.starts, tokens.ends, self._buffer(skips) if skips else op.skip
        return self._fuser.stage(batch, rows.Pool(x, op.kind, *span, self._fuser.new(batch, x.width)))

    @_lower.register
    def _(self, op: ops.ClearEmpty, name: str, layout: str) -> Matrix:
        x = self._matrix(name)
        return elementwise(
            ex.IfPositive(self._values[layout].layout.lengths, x.expression, ex.Constant(0.0)), x
        )

    @_lower.register
    def _(self, op: ops.Attention, layout_name: str, *inputs: str) -> Matrix:
        if op.features - _ATTENTION_FEATURES or op.heads % op.kv_heads:
            raise CompilerBug(f"`native` has no attention with {sorted(op.features)}")
        tokens: _Tokens = self._values[layout_name]
        layout = tokens.layout
        first_cache = len(inputs) - op.cache_count
        is_cross = isinstance(op.pattern, ops.Cross)
        query, *new = map(self._buffer, inputs[:first_cache])
        if not (new or is_cross):
            width, kv_width, _ = op.widths
            new = [query.columns(width, kv_width), query.columns(width + kv_width, kv_width)]
            query = query.columns(0, width)
        heads = self._heads(op)
        source: Any = self._cache(op, heads, inputs[first_cache:]) if op.cached else tuple(new)
        if op.cached and not is_cross:
            self._schedule.add(self._fuser.scope, keys.Append(new[0], new[1], heads, layout, source))
        key_layout = tokens.attached if is_cross and not op.cached else layout
        mask = None
        if isinstance(op.pattern, ops.Masked):
            mask = attention.PairMask(tokens.attached, self.sizes[SEQUENCE], self._buffer(tokens.sources))
        result = self._fuser.new(tokens.axis, op.widths[0], self._result_type())
        kernel = attention.Attention(
            queries=query,
            source=source,
            layout=layout,
            key_starts=key_layout.starts,
            key_counts=tokens.attached if is_cross and op.cached else key_layout.lengths,
            heads=heads,
            kv_heads=op.kv_heads,
            scale=op.scale,
            causal=op.causal,
            window=op.window,
            softcap=op.softcap,
            slopes=self._operands.vector(op.bias.slopes, op.heads)
            if isinstance(op.bias, ops.Alibi)
            else None,
            by_distance=self._operands.by_distance(op.bias, op.heads)
            if isinstance(op.bias, ops.Relative)
            else None,
            mask=mask,
            result=result,
        )
        self._schedule.add(self._fuser.scope, kernel)
        return stored(result, tokens.axis)

    def _attention_arithmetic(self, op: ops.Attention) -> Floats:
        """In a coarse engine a cache is in bf16 on any CPU, since reading it is most of a long row's step."""
        isa = self._schedule.isa
        is_narrow = self._precision.is_coarse and (op.cached or isa.has_bf16)
        return Floats(BF16, pairs=isa.has_bf16) if is_narrow else Floats()

    def _heads(self, op: ops.Attention) -> keys.Heads:
        rotary = None
        if rope := op.rope:
            if rope.size > op.head_size:
                raise ValueError(f"a head of {op.head_size} has no {rope.size} channels to rotate")
            cos, sin = (self._operands.rows(table, *rope.cos.shape) for table in (rope.cos, rope.sin))
            rotary = keys.Rotary(cos, sin, self._schedule.size(rope.cos.shape[0]), rope.pairs)
        return keys.Heads(op.head_size, self._attention_arithmetic(op), self._schedule.isa.lanes, rotary)

    def _cache(self, op: ops.Attention, heads: keys.Heads, names: tuple[str, ...]) -> keys.Cache:
        capacity = self._schedule.size()
        key, value = (self._schedule.external(heads.arithmetic.weight_word, 1) for _ in names)
        for name, buffer in zip(names, (key, value), strict=True):
            self.caches[name] = CachePort(buffer, capacity, op.kv_heads, heads, buffer is key)
        return keys.Cache(key, value, capacity)

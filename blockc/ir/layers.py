"""One stack's layers as IR. Norm placement, gating and adapters become plain dataflow here."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from blockc.bundle.signature import GLOBAL_MASK, PAIR_MASK, SEQUENCE
from blockc.ir import ops
from blockc.ir.biases import position_bias
from blockc.ir.folded import UnfoldedKernel
from blockc.ir.graph import Scope
from blockc.ir.nodes import NodeBuilder
from blockc.ir.tables import RopeTable
from blockc.spec import model

Sublayer = Callable[[Scope, model.Layer, str], str]


class Stream(NamedTuple):
    """A residual stream."""

    tokens: str
    layout: str


@dataclass
class StackBuilder:
    nodes: NodeBuilder
    spec: model.Spec
    layout: str
    memory: Stream | None
    expert_ids: list[str] = field(default_factory=list)

    def build(self, stack: Scope, x: str) -> str:
        for index, layer in enumerate(self.spec.layers):
            scope = replace(stack, layer=index)
            if not layer.is_one_stage:
                x = self._sequential(scope, layer, x, self.nodes.tap)
                continue
            # It comes first, so that nothing after the last attention reads another token.
            convolved = (
                self._convolution(scope / "convolution", layer.convolution, x) if layer.convolution else None
            )
            x = (
                self._parallel(scope, layer, x)
                if layer.placement.is_parallel
                else self._sequential(scope, layer, x)
            )
            if convolved:
                x = self._add(scope / "convolution", x, convolved)
                x = self.nodes.norm(scope / "convolution_norm", layer.norm, x)
            self.nodes.tap(scope, x)
        if norm := self.spec.final_norm:
            x = self.nodes.tap(stack / "final_norm", self.nodes.norm(stack / "final_norm", norm, x))
        return x

    def _sequential(
        self, scope: Scope, layer: model.Layer, x: str, tap: Callable[[Scope, str], object] | None = None
    ) -> str:
        cross = self._cross_attention if layer.cross_attention else None
        for name, run in (("attention", self._attention), ("cross_attention", cross), ("ffn", self._ffn)):
            if run:
                x = self._residual(
                    scope / name, layer, run, x, name != "attention" or layer.attention.input_norm
                )
                if tap:
                    tap(scope / name, x)
        return x

    def _residual(self, scope: Scope, layer: model.Layer, run: Sublayer, x: str, norms: bool) -> str:
        nodes = self.nodes
        if layer.placement.norms_the_sum:
            update = self._branch(scope, layer, run, x)
            total = self._add(scope, nodes.scaled(scope / "skip", layer.skip_scale, x), update)
            return nodes.norm(scope / "norm", layer.norm, total)
        normed = nodes.norm(scope / "norm", layer.norm if norms else None, x)
        return self._add(scope, x, self._branch(scope, layer, run, normed))

    def _parallel(self, scope: Scope, layer: model.Layer, x: str) -> str:
        attention, ffn = scope / "attention", scope / "ffn"
        normed = self.nodes.norm(attention / "norm", layer.norm, x)
        attended = self._add(attention, x, self._branch(attention, layer, self._attention, normed))
        if layer.placement is model.Placement.PARALLEL:
            normed = self.nodes.norm(ffn / "norm", layer.norm, x)
        return self._add(ffn, attended, self._branch(ffn, layer, self._ffn, normed))

    def _branch(self, scope: Scope, layer: model.Layer, run: Sublayer, x: str) -> str:
        update = run(scope, layer, x)
        if layer.placement is model.Placement.SANDWICH:
            update = self.nodes.norm(scope / "output_norm", layer.norm, update)
        if layer.layer_scale:
            gain = self.nodes.parameters[f"{scope}.layer_scale.weight"]
            update = self.nodes.emit(scope / "layer_scale", ops.ScaleChannels(gain), update)
        return update

    def _add(self, scope: Scope, x: str, update: str) -> str:
        return self.nodes.emit(scope / "residual", ops.Add(), x, update)

    def _convolution(self, scope: Scope, spec: model.Convolution, x: str) -> str:
        kernel = self.nodes.linear_op(scope)
        x = self.nodes.emit(scope / "window", ops.Unfold(spec.size), x, self.layout)
        x = self.nodes.emit(scope / "product", ops.Linear(UnfoldedKernel(kernel.weight), kernel.bias), x)
        return self.nodes.emit(scope / "activation", ops.Activate(spec.activation), x)

    def _linear(self, scope: Scope, x: str) -> str:
        return self.nodes.linear(scope, x, self.layout)

    def _attention(self, scope: Scope, layer: model.Layer, x: str) -> str:
        nodes = self.nodes
        spec = layer.attention
        projections = []
        for kind in ("", "global_") if spec.global_tokens and spec.global_tokens.separate else ("",):
            for name in ("query", "key", "value"):
                projected = self._linear(scope / f"{kind}{name}", x)
                if spec.qk_norm and name != "value":
                    norm = ops.HeadNorm(nodes.norm_op(scope / f"{name}_norm", layer.norm))
                    projected = nodes.emit(scope / f"{kind}{name}_norm", norm, projected)
                projections.append(projected)
        layout = self.layout
        if spec.mask:
            mask = nodes.input(PAIR_MASK, ops.Element.FLOAT, SEQUENCE, SEQUENCE)
            layout = nodes.shared(Scope("padding.masked"), ops.Attach(), layout, mask)
        elif spec.global_tokens:
            marks = nodes.input(GLOBAL_MASK, ops.Element.INDEX, SEQUENCE)
            marks = nodes.shared(Scope("padding.marks"), ops.Pack(), marks, layout)
            layout = nodes.shared(Scope("padding.marked"), ops.Attach(), layout, marks)
        return self._linear(
            scope / "output", nodes.emit(scope, self._mixer(scope, layer), layout, *projections)
        )

    def _cross_attention(self, scope: Scope, layer: model.Layer, x: str) -> str:
        spec = layer.cross_attention
        assert spec
        assert self.memory
        query = self._linear(scope / "query", x)
        key, value = (self.nodes.linear(scope / name, *self.memory) for name in ("key", "value"))
        both = self.nodes.shared(Scope("padding.crossed"), ops.Attach(), self.layout, self.memory.layout)
        limit = self.spec.limits.sequence
        op = ops.Attention(**_heads(spec), scale=spec.scale, max_length=limit, pattern=ops.Cross())
        return self._linear(scope / "output", self.nodes.emit(scope, op, both, query, key, value))

    def _mixer(self, scope: Scope, layer: model.Layer) -> ops.TokenMixer:
        spec = layer.attention
        limit = self.spec.limits.sequence
        rope = None
        if rotary := spec.rotary:
            rope = ops.RoPE(RopeTable(rotary, limit, "cos"), RopeTable(rotary, limit, "sin"), rotary.pairs)
        if spec.kind is model.AttentionKind.LINEAR:
            return ops.LinearAttention(**_heads(spec), rope=rope)
        return ops.Attention(
            **_heads(spec),
            rope=rope,
            scale=spec.scale,
            max_length=limit,
            # A window that no accepted input outgrows hides nothing, and would only cost a mask.
            window=spec.window if spec.window and (spec.window < limit or spec.global_tokens) else None,
            softcap=spec.softcap,
            pattern=self._pattern(spec),
            bias=position_bias(self.nodes, scope, layer, limit),
        )

    def _pattern(self, spec: model.Attention) -> ops.Pattern | None:
        """The spec allows at most one of these."""
        if spec.global_tokens:
            return ops.Longformer(self.spec.limits.global_tokens or 0)
        return ops.BigBird(spec.sparse) if spec.sparse else ops.Masked() if spec.mask else None

    def _ffn(self, scope: Scope, layer: model.Layer, x: str) -> str:
        spec = layer.ffn
        result = self._moe(scope, spec, spec.experts, x) if spec.experts else self._mlp(scope, spec, x)
        if not (adapter := spec.adapter):
            return result
        scope /= "adapter"
        is_serial = adapter.placement is model.AdapterPlacement.SERIAL
        hidden = self._linear(scope / "down", result if is_serial else x)
        hidden = self.nodes.emit(scope / "activation", ops.Activate(adapter.activation), hidden)
        update = self.nodes.scaled(scope / "scale", adapter.scale, self._linear(scope / "up", hidden))
        return self.nodes.emit(scope, ops.Add(), result, update)

    def _mlp(self, scope: Scope, spec: model.FeedForward, x: str) -> str:
        hidden = self._linear(scope / ("gate" if spec.activation.gated else "up"), x)
        hidden = self.nodes.emit(scope / "activation", ops.Activate(spec.activation.nonlinearity), hidden)
        if spec.activation.gated:
            hidden = self.nodes.emit(scope / "gated", ops.Multiply(), hidden, self._linear(scope / "up", x))
        return self._linear(scope / "down", hidden)

    def _moe(self, scope: Scope, spec: model.FeedForward, experts: model.Experts, x: str) -> str:
        linear = self.nodes.linear_op

        def expert(own: Scope) -> ops.MLP:
            gate = linear(own / "gate") if spec.activation.gated else None
            return ops.MLP(
                ops.Activate(spec.activation.nonlinearity), gate, linear(own / "up"), linear(own / "down")
            )

        mlps = tuple(expert(scope / f"experts.{number}") for number in range(experts.count))
        op = ops.MoE(linear(scope / "router"), mlps, experts.top_k, experts.renormalize)
        result, chosen = self.nodes.emit_two(scope, "chosen", op, x)
        self.expert_ids.append(chosen)
        return result


def _heads(spec: model.Attention) -> dict[str, Any]:
    return {name: getattr(spec, name) for name in ("heads", "kv_heads", "head_size", "causal")}

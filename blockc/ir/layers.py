"""One stack's layers as IR. Norm placement, gating and adapters are only wiring, and end here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from blockc.bundle.signature import GLOBAL_MASK, PAIR_MASK
from blockc.ir import ops
from blockc.ir.tables import AlibiSlopes, RopeTable
from blockc.ir.wiring import GraphBuilder
from blockc.spec import model


@dataclass
class Layers:
    wire: GraphBuilder
    spec: model.Spec
    layout: str
    memory: tuple[str, str] | None
    """Its tokens, and their arrangement."""
    taps: dict[str, str] = field(default_factory=dict)
    expert_ids: list[str] = field(default_factory=list)

    def layer(self, scope: str, layer: model.Layer, x: str) -> str:
        if layer.placement.is_parallel:
            self.taps[scope] = self._parallel(scope, layer, x)
            return self.taps[scope]
        branches: dict[str, Callable[[str, model.Layer, str], str]] = {"attention": self._attention}
        if layer.cross_attention:
            branches["cross_attention"] = partial(self._cross_attention, layer.cross_attention)
        for name, branch in (branches | {"ffn": self._ffn}).items():
            has_norm = name != "attention" or layer.attention.input_norm
            x = self.taps[f"{scope}.{name}"] = self._residual(f"{scope}.{name}", layer, branch, has_norm, x)
        return x

    def _residual(
        self,
        scope: str,
        layer: model.Layer,
        branch: Callable[[str, model.Layer, str], str],
        has_norm: bool,
        x: str,
    ) -> str:
        wire = self.wire
        if layer.placement.norms_the_sum:
            update, skip = branch(scope, layer, x), wire.scaled(f"{scope}.skip", layer.skip_scale, x)
            return wire.norm(f"{scope}.norm", layer.norm, self._add(scope, skip, update))
        update = branch(scope, layer, wire.norm(f"{scope}.norm", layer.norm if has_norm else None, x))
        if layer.placement is model.Placement.SANDWICH:
            update = wire.norm(f"{scope}.output_norm", layer.norm, update)
        return self._add(scope, x, update)

    def _parallel(self, scope: str, layer: model.Layer, x: str) -> str:
        attention, ffn = f"{scope}.attention", f"{scope}.ffn"
        normed = self.wire.norm(f"{attention}.norm", layer.norm, x)
        attended = self._add(attention, x, self._attention(attention, layer, normed))
        if layer.placement is model.Placement.PARALLEL:
            normed = self.wire.norm(f"{ffn}.norm", layer.norm, x)
        return self._add(ffn, attended, self._ffn(ffn, layer, normed))

    def _add(self, scope: str, x: str, update: str) -> str:
        return self.wire.emit(f"{scope}.residual", ops.Add(), x, update)

    def _linear(self, scope: str, x: str) -> str:
        return self.wire.linear(scope, x, self.layout)

    def _attention(self, scope: str, layer: model.Layer, x: str) -> str:
        wire, spec, layout, projections = self.wire, layer.attention, self.layout, []
        for kind in ("", "global_") if spec.global_tokens and spec.global_tokens.separate else ("",):
            for name in ("query", "key", "value"):
                projected = self._linear(f"{scope}.{kind}{name}", x)
                if spec.qk_norm and name != "value":
                    norm = ops.HeadNorm(wire.norm_op(f"{scope}.{name}_norm", layer.norm))
                    projected = wire.emit(f"{scope}.{kind}{name}_norm", norm, projected)
                projections.append(projected)
        if spec.mask:
            mask = wire.declare(PAIR_MASK, ops.Element.FLOAT, ops.SEQUENCE, ops.SEQUENCE)
            layout = wire.shared("padding.masked", ops.Attach(), layout, mask)
        elif spec.global_tokens:
            marks = wire.declare(GLOBAL_MASK, ops.Element.INDEX, ops.SEQUENCE)
            layout = wire.shared("padding.marked", ops.Attach(), layout, marks)
        return self._linear(f"{scope}.output", wire.emit(scope, self._mixer(spec), layout, *projections))

    def _cross_attention(self, spec: model.Attention, scope: str, layer: model.Layer, x: str) -> str:
        assert self.memory
        wire, (tokens, theirs) = self.wire, self.memory
        query = self._linear(f"{scope}.query", x)
        key, value = (wire.linear(f"{scope}.{name}", tokens, theirs) for name in ("key", "value"))
        both = wire.shared("padding.crossed", ops.Attach(), self.layout, theirs)
        op = ops.Attention(
            **_heads(spec), scale=spec.scale, keys=ops.Keys.MEMORY, longest=self.spec.limits.sequence
        )
        return self._linear(f"{scope}.output", wire.emit(scope, op, both, query, key, value))

    def _mixer(self, spec: model.Attention) -> ops.TokenMixer:
        limit, rotate = self.spec.limits.sequence, None
        if waves := spec.rotary:
            rotate = ops.RoPE(RopeTable(waves, limit, "cos"), RopeTable(waves, limit, "sin"), waves.pairs)
        if spec.kind is model.AttentionKind.LINEAR:
            return ops.LinearAttention(**_heads(spec), rotate=rotate)
        return ops.Attention(
            **_heads(spec),
            rotate=rotate,
            scale=spec.scale,
            # A window that no accepted input outgrows hides nothing, and would only cost a mask.
            window=spec.window if spec.window and (spec.window < limit or spec.global_tokens) else None,
            softcap=spec.softcap,
            slopes=AlibiSlopes(spec.heads) if spec.alibi else None,
            keys=ops.Keys.MASKED if spec.mask else ops.Keys.OWN,
            global_tokens=self.spec.limits.global_tokens if spec.global_tokens else None,
            sparse=spec.sparse,
            longest=limit,
        )

    def _ffn(self, scope: str, layer: model.Layer, x: str) -> str:
        wire, spec = self.wire, layer.ffn
        result = (
            self._experts(scope, spec, spec.experts, x) if spec.experts else self._network(scope, spec, x)
        )
        if not (adapter := spec.adapter):
            return result
        scope, read = f"{scope}.adapter", result if adapter.placement is model.AdapterPlacement.SERIAL else x
        hidden = wire.emit(
            f"{scope}.activation", ops.Activate(adapter.activation), self._linear(f"{scope}.down", read)
        )
        update = wire.scaled(f"{scope}.scale", adapter.scale, self._linear(f"{scope}.up", hidden))
        return wire.emit(scope, ops.Add(), result, update)

    def _network(self, scope: str, spec: model.FeedForward, x: str) -> str:
        first = self._linear(f"{scope}.gate" if spec.activation.gated else f"{scope}.up", x)
        hidden = self.wire.emit(f"{scope}.activation", ops.Activate(spec.activation.nonlinearity), first)
        if spec.activation.gated:
            hidden = self.wire.emit(f"{scope}.gated", ops.Multiply(), hidden, self._linear(f"{scope}.up", x))
        return self._linear(f"{scope}.down", hidden)

    def _experts(self, scope: str, spec: model.FeedForward, experts: model.Experts, x: str) -> str:
        linear, activate = self.wire.linear_op, ops.Activate(spec.activation.nonlinearity)
        networks = tuple(
            ops.MLP(
                activate,
                linear(f"{name}.gate") if spec.activation.gated else None,
                linear(f"{name}.up"),
                linear(f"{name}.down"),
            )
            for name in (f"{scope}.experts.{number}" for number in range(experts.count))
        )
        op = ops.MoE(linear(f"{scope}.router"), networks, experts.top_k, experts.renormalize)
        result, chosen = self.wire.emit_two(scope, "chosen", op, x)
        self.expert_ids.append(chosen)
        return result


def _heads(spec: model.Attention) -> dict[str, Any]:
    return {
        "heads": spec.heads,
        "kv_heads": spec.kv_heads,
        "head_size": spec.head_size,
        "causal": spec.causal,
    }

"""Every kind of attention in its plainest form: all pairs of tokens, and a mask."""

# Calling an nn.Module is untyped in PyTorch.
# mypy: disable-error-code="no-any-return"

import torch
from torch import Tensor, nn
from torch.nn import functional

from blockc.reference.parts import Context, Sublayer, capped, make_norm, real_tokens
from blockc.reference.positions import alibi, rotate
from blockc.spec import model


class Attention(Sublayer):
    def __init__(self, spec: model.Spec, index: int, settings: model.Attention, over_memory: bool) -> None:
        super().__init__(spec, index, settings.input_norm)
        self.spec, self.over_memory, self.drop_rate = settings, over_memory, spec.training.attention_dropout
        width, size, bias = spec.width, settings.head_size, settings.bias
        counts = settings.heads, settings.kv_heads, settings.kv_heads
        self.query, self.key, self.value = (nn.Linear(width, heads * size, bias) for heads in counts)
        if settings.global_tokens and settings.global_tokens.separate:
            self.global_query, self.global_key, self.global_value = (
                nn.Linear(width, heads * size, bias) for heads in counts
            )
        self.query_norm = make_norm(self.layer.norm if settings.qk_norm else None, size)
        self.key_norm = make_norm(self.layer.norm if settings.qk_norm else None, size)
        self.output = nn.Linear(settings.heads * size, width, settings.output_bias)

    def branch(self, x: Tensor, context: Context) -> Tensor:
        source, lengths = (
            (context.memory, context.memory_lengths) if self.over_memory else (x, context.lengths)
        )
        assert source is not None
        marks = context.global_attention_mask if self.spec.global_tokens else None
        offsets = context.attn_mask if self.spec.mask else None
        visible = _visible(self.spec, x, source, lengths, marks, offsets)
        mixed = self.mix(self.query(x), self.key(source), self.value(source), visible, offsets, context)
        if marks is not None and self.spec.global_tokens and self.spec.global_tokens.separate:
            own = self.mix(
                self.global_query(x), self.global_key(x), self.global_value(x), visible, None, context
            )
            mixed = torch.where(marks.bool()[..., None], own, mixed)
        return self.output(mixed)

    def mix(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        visible: Tensor | None,
        offsets: Tensor | None,
        context: Context,
    ) -> Tensor:
        spec, drop_rate = self.spec, self.drop_rate if self.training else 0.0
        query, key, value = (
            torch.unflatten(x, -1, (-1, spec.head_size)).transpose(1, 2) for x in (query, key, value)
        )
        if not key.shape[2]:
            return query.transpose(1, 2).flatten(2) * 0
        query, key = self.query_norm(query), self.key_norm(key)
        if spec.rotary:
            query, key = (rotate(spec.rotary, x, context.position_ids) for x in (query, key))
        key, value = (shared.repeat_interleave(spec.heads // spec.kv_heads, dim=1) for shared in (key, value))
        if spec.kind is model.AttentionKind.LINEAR:
            weights = _features(query) @ _features(key).mT
            weights = weights if visible is None else weights * visible
            mixed = weights @ value / weights.sum(-1, keepdim=True).clamp(min=model.LEAST_LINEAR_WEIGHT)
        elif spec.softcap or spec.alibi or offsets is not None:
            scores = capped(query @ key.mT * spec.scale, spec.softcap)
            scores = scores + alibi(query) if spec.alibi else scores
            if offsets is not None and visible is not None:
                # Softmax ignores the shift. Without it, a row of -1e9 would round the scores away.
                offsets = offsets[:, None].masked_fill(~visible, -torch.inf)
                scores = scores + (offsets - offsets.detach().amax(dim=-1, keepdim=True).nan_to_num(neginf=0))
            mixed = functional.dropout(_softmax(scores, visible), drop_rate) @ value
        else:
            mixed = functional.scaled_dot_product_attention(
                query, key, value, visible, drop_rate, spec.causal and visible is None, scale=spec.scale
            )
        return mixed.transpose(1, 2).flatten(2)


def _features(x: Tensor) -> Tensor:
    """elu(x) + 1, without the cancellation."""
    return torch.where(x > 0, x + 1, x.clamp(max=0).exp())


def _softmax(scores: Tensor, visible: Tensor | None) -> Tensor:
    """A query that sees no key gets zeros, as from `scaled_dot_product_attention`."""
    if visible is None:
        return scores.softmax(dim=-1)
    sees = visible.any(dim=-1, keepdim=True)
    return scores.masked_fill(~visible, -torch.inf).masked_fill(~sees, 0).softmax(dim=-1) * sees


def _visible(
    spec: model.Attention,
    x: Tensor,
    source: Tensor,
    lengths: Tensor | None,
    marks: Tensor | None,
    offsets: Tensor | None,
) -> Tensor | None:
    """[batch, 1, queries, keys], or None where PyTorch's own kernel needs no mask."""
    needs_triangle = spec.causal and (spec.softcap or spec.alibi or spec.kind is model.AttentionKind.LINEAR)
    if lengths is None and offsets is None and not (spec.window or spec.sparse or needs_triangle):
        return None
    visible = x.new_ones(len(x), x.shape[1], source.shape[1], dtype=torch.bool)
    if spec.window:
        visible = visible.triu(1 - spec.window).tril(spec.window - 1)
    if spec.causal:
        visible = visible.tril()
    if spec.sparse:
        rows = [x.shape[1]] * len(x) if lengths is None else lengths.tolist()
        visible = torch.stack([_blocks(spec.sparse, length, x.shape[1]) for length in rows]).to(x.device)
    if marks is not None:
        visible = visible | marks.bool()[:, None] | marks.bool()[..., None]
    if offsets is not None:
        visible = visible & (offsets > -torch.inf)
    return (visible if lengths is None else visible & real_tokens(source, lengths)[:, None])[:, None]


def _blocks(spec: model.Sparse, length: int, padded_length: int) -> Tensor:
    count, owners = -(-length // spec.size), torch.arange(padded_length) // spec.size
    blocks = torch.ones(2 * [-(-padded_length // spec.size)], dtype=torch.bool)
    blocks = blocks.triu(-spec.window_blocks).tril(spec.window_blocks)
    blocks[: spec.global_blocks] = blocks[:, : spec.global_blocks] = True
    for block in range(count):
        blocks[block, [draw % count for draw in spec.draws(block)]] = True
    return blocks[owners][:, owners]

"""Every kind of attention in its plainest form: all pairs of tokens, and a mask."""

# Calling an nn.Module is untyped in PyTorch.
# mypy: disable-error-code="no-any-return"

import torch
from torch import Tensor, nn
from torch.nn import functional

from blockc.reference.parts import Context, Sublayer, Table, make_norm, real_tokens, softcap
from blockc.reference.positions import alibi, relative_bias, relative_rows, rotate
from blockc.spec import model


class PositionProjection(nn.Module):
    """Not an `nn.Linear`, since it never meets a token and so must not be quantised as one."""

    def __init__(self, inputs: int, outputs: int, has_bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if has_bias else None


class Attention(Sublayer):
    def __init__(self, spec: model.Spec, index: int, settings: model.Attention, is_cross: bool) -> None:
        super().__init__(spec, index, settings.input_norm)
        self.spec = settings
        self.is_cross = is_cross
        self.drop_rate = spec.training.attention_dropout
        width = spec.width
        size = settings.head_size
        counts = settings.heads, settings.kv_heads, settings.kv_heads
        self.query, self.key, self.value = (nn.Linear(width, heads * size, settings.bias) for heads in counts)
        if settings.global_tokens and settings.global_tokens.separate:
            self.global_query, self.global_key, self.global_value = (
                nn.Linear(width, heads * size, settings.bias) for heads in counts
            )
        self.query_norm = make_norm(self.layer.norm if settings.qk_norm else None, size)
        self.key_norm = make_norm(self.layer.norm if settings.qk_norm else None, size)
        if settings.relative_bias:
            self.relative_bias = Table(settings.relative_bias.buckets, settings.heads)
        if table := settings.disentangled:
            self.relative_positions = Table(table.rows, width)
            self.relative_norm = make_norm(self.layer.norm if table.norm else None, width)
            for name in table.terms.projections if table.separate else ():
                outputs = getattr(self, name).out_features
                self.add_module(f"position_{name}", PositionProjection(width, outputs, settings.bias))
        self.output = nn.Linear(settings.heads * size, width, settings.output_bias)

    def branch(self, x: Tensor, context: Context) -> Tensor:
        source, lengths = (context.memory, context.memory_lengths) if self.is_cross else (x, context.lengths)
        assert source is not None
        global_mask = context.global_attention_mask if self.spec.global_tokens else None
        bias = context.attn_mask if self.spec.mask else None
        mask = _attention_mask(self.spec, x, source, lengths, global_mask, bias)
        out = self.attend(self.query(x), self.key(source), self.value(source), mask, bias, context)
        if global_mask is not None and self.spec.global_tokens and self.spec.global_tokens.separate:
            query, key, value = self.global_query(x), self.global_key(x), self.global_value(x)
            global_out = self.attend(query, key, value, mask, None, context)
            out = torch.where(global_mask.bool()[..., None], global_out, out)
        return self.output(out)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        context: Context,
    ) -> Tensor:
        spec = self.spec
        drop_rate = self.drop_rate if self.training else 0.0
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
            weights = weights if mask is None else weights * mask
            out = weights @ value / weights.sum(-1, keepdim=True).clamp(min=model.LEAST_LINEAR_WEIGHT)
        elif spec.softcap or spec.has_position_bias or bias is not None:
            scores = softcap(query @ key.mT * spec.scale, spec.softcap)
            if spec.alibi:
                scores = scores + alibi(query)
            if spec.relative_bias:
                scores = scores + relative_bias(spec, self.relative_bias.weight, query.shape[2])
            if spec.disentangled:
                scores = scores + self.disentangled(spec.disentangled, query, key, scores) * spec.scale
            if bias is not None and mask is not None:
                # Softmax ignores the shift. Unshifted, a row of -1e9 would round the scores away.
                bias = bias[:, None].masked_fill(~mask, -torch.inf)
                scores = scores + (bias - bias.detach().amax(dim=-1, keepdim=True).nan_to_num(neginf=0))
            out = functional.dropout(_softmax(scores, mask), drop_rate) @ value
        else:
            out = functional.scaled_dot_product_attention(
                query, key, value, mask, drop_rate, spec.causal and mask is None, scale=spec.scale
            )
        return out.transpose(1, 2).flatten(2)

    def disentangled(self, spec: model.Disentangled, query: Tensor, key: Tensor, scores: Tensor) -> Tensor:
        table = self.relative_norm(self.relative_positions.weight)
        rows = relative_rows(spec, scores)
        total = torch.zeros_like(scores)
        for name in spec.terms.projections:
            projection = getattr(self, f"position_{name}" if spec.separate else name)
            projected = functional.linear(table, projection.weight, projection.bias)
            heads = torch.unflatten(projected, -1, (-1, self.spec.head_size)).transpose(0, 1)
            heads = heads.repeat_interleave(self.spec.heads // len(heads), dim=0)
            if name == "key":
                total = total + (query @ heads.mT).gather(-1, rows)
            else:
                total = total + (heads @ key.mT).gather(-2, rows)
        return total


def _features(x: Tensor) -> Tensor:
    """elu(x) + 1, without the cancellation."""
    return torch.where(x > 0, x + 1, x.clamp(max=0).exp())


def _softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    """A query that sees no key gets zeros, as from `scaled_dot_product_attention`."""
    if mask is None:
        return scores.softmax(dim=-1)
    sees = mask.any(dim=-1, keepdim=True)
    return scores.masked_fill(~mask, -torch.inf).masked_fill(~sees, 0).softmax(dim=-1) * sees


def _attention_mask(
    spec: model.Attention,
    x: Tensor,
    source: Tensor,
    lengths: Tensor | None,
    global_mask: Tensor | None,
    bias: Tensor | None,
) -> Tensor | None:
    """[batch, 1, queries, keys], or None where PyTorch's own kernel needs no mask."""
    is_explicit = spec.softcap or spec.has_position_bias or spec.kind is model.AttentionKind.LINEAR
    needs_triangle = spec.causal and is_explicit
    if lengths is None and bias is None and not (spec.window or spec.sparse or needs_triangle):
        return None
    mask = x.new_ones(len(x), x.shape[1], source.shape[1], dtype=torch.bool)
    if spec.window:
        mask = mask.triu(1 - spec.window).tril(spec.window - 1)
    if spec.causal:
        mask = mask.tril()
    if spec.sparse:
        row_lengths = [x.shape[1]] * len(x) if lengths is None else lengths.tolist()
        mask = torch.stack([_sparse_mask(spec.sparse, n, x.shape[1]) for n in row_lengths]).to(x.device)
    if global_mask is not None:
        mask = mask | global_mask.bool()[:, None] | global_mask.bool()[..., None]
    if bias is not None:
        mask = mask & (bias > -torch.inf)
    return (mask if lengths is None else mask & real_tokens(source, lengths)[:, None])[:, None]


def _sparse_mask(spec: model.Sparse, length: int, padded_length: int) -> Tensor:
    count, padded_count = -(-length // spec.size), -(-padded_length // spec.size)
    blocks = torch.ones(padded_count, padded_count, dtype=torch.bool)
    blocks = blocks.triu(-spec.window_blocks).tril(spec.window_blocks)
    blocks[: spec.global_blocks] = blocks[:, : spec.global_blocks] = True
    for block in range(count):
        blocks[block, [draw % count for draw in spec.draws(block)]] = True
    block_of_token = torch.arange(padded_length) // spec.size
    return blocks[block_of_token][:, block_of_token]

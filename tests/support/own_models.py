"""Modules in the styles that people train themselves, with those styles' names and habits."""

import torch
from torch import nn
from torch.nn import functional


def _heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def _module(**parts):
    return nn.ModuleDict(parts)


class NanoGpt(nn.Module):
    """It saves its causal mask, ties its output, and gives only the last token's logits."""

    def __init__(self, n_embd=48, n_head=3, n_layer=3, block_size=48, vocab_size=65, bias=False):
        super().__init__()
        self.n_head = n_head
        blocks = nn.ModuleList(
            _module(
                ln_1=nn.LayerNorm(n_embd, bias=bias),
                attn=_module(
                    c_attn=nn.Linear(n_embd, 3 * n_embd, bias), c_proj=nn.Linear(n_embd, n_embd, bias)
                ),
                ln_2=nn.LayerNorm(n_embd, bias=bias),
                mlp=_module(
                    c_fc=nn.Linear(n_embd, 4 * n_embd, bias), c_proj=nn.Linear(4 * n_embd, n_embd, bias)
                ),
            )
            for _ in range(n_layer)
        )
        for block in blocks:
            block.attn.register_buffer("bias", torch.ones(1, 1, block_size, block_size).tril())
        self.transformer = _module(
            wte=nn.Embedding(vocab_size, n_embd),
            wpe=nn.Embedding(block_size, n_embd),
            h=blocks,
            ln_f=nn.LayerNorm(n_embd, bias=bias),
        )
        self.lm_head = nn.Linear(n_embd, vocab_size, bias=False)
        self.transformer.wte.weight = self.lm_head.weight

    def forward(self, idx, targets=None):
        length = idx.shape[1]
        x = self.transformer.wte(idx) + self.transformer.wpe(torch.arange(length))
        for block in self.transformer.h:
            q, k, v = (_heads(each, self.n_head) for each in block.attn.c_attn(block.ln_1(x)).chunk(3, -1))
            mixed = functional.scaled_dot_product_attention(
                q, k, v, block.attn.bias[..., :length, :length] > 0
            )
            x = x + block.attn.c_proj(mixed.transpose(1, 2).flatten(2))
            x = x + block.mlp.c_proj(functional.gelu(block.mlp.c_fc(block.ln_2(x))))
        return self.lm_head(self.transformer.ln_f(x)[:, [-1]]), None


class Llama(nn.Module):
    """As Meta wrote it: neighbouring channels rotate together, as complex numbers."""

    def __init__(self, dim=64, n_heads=4, n_kv_heads=2, n_layers=3, theta=5e4, max_seq_len=70, window=None):
        super().__init__()
        self.counts, self.window = (n_heads, n_kv_heads, n_kv_heads), window
        size = dim // n_heads
        self.tok_embeddings = nn.Embedding(90, dim)
        self.layers = nn.ModuleList(
            _module(
                attention=_module(
                    **{
                        name: nn.Linear(dim, size * n, False)
                        for name, n in zip(("wq", "wk", "wv"), self.counts, strict=True)
                    },
                    wo=nn.Linear(dim, dim, False),
                ),
                feed_forward=_module(
                    w1=nn.Linear(dim, 100, False),
                    w2=nn.Linear(100, dim, False),
                    w3=nn.Linear(dim, 100, False),
                ),
                attention_norm=nn.RMSNorm(dim, 1e-6),
                ffn_norm=nn.RMSNorm(dim, 1e-6),
            )
            for _ in range(n_layers)
        )
        self.norm = nn.RMSNorm(dim, 1e-6)
        self.output = nn.Linear(dim, 90, False)
        angles = torch.arange(max_seq_len)[:, None] * theta ** -(torch.arange(0, size, 2) / size)
        self.register_buffer("freqs_cis", torch.polar(torch.ones_like(angles), angles))

    def rotated(self, x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * self.freqs_cis[: x.shape[2]]).flatten(-2)

    def forward(self, tokens):
        x = self.tok_embeddings(tokens)
        mask = (
            torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril().triu(1 - (self.window or x.shape[1]))
        )
        for layer in self.layers:
            attention, ffn, normed = layer.attention, layer.feed_forward, layer.attention_norm(x)
            q, k, v = map(_heads, (attention[name](normed) for name in ("wq", "wk", "wv")), self.counts)
            mixed = functional.scaled_dot_product_attention(
                self.rotated(q), self.rotated(k), v, mask, enable_gqa=True
            )
            x = x + attention.wo(mixed.transpose(1, 2).flatten(2))
            normed = layer.ffn_norm(x)
            x = x + ffn.w2(functional.silu(ffn.w1(normed)) * ffn.w3(normed))
        return self.output(self.norm(x))


class _Gamma(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))


class TimmVit(nn.Module):
    """With `registers` it is laid out like timm's DINOv2: only the patches get positions."""

    def __init__(self, image=(16, 16), channels=3, width=48, heads=6, registers=0, averages=False):
        super().__init__()
        self.heads, self.image, self.averages = heads, image, averages
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.reg_token = nn.Parameter(torch.zeros(1, registers, width)) if registers else None
        self.pos_embed = nn.Parameter(torch.zeros(1, image[0] * image[1] // 16 + (not registers), width))
        self.patch_embed = _module(proj=nn.Conv2d(channels, width, 4, 4))
        self.blocks = nn.ModuleList(
            _module(
                norm1=nn.LayerNorm(width, 1e-6),
                attn=_module(qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width)),
                ls1=_Gamma(width),
                norm2=nn.LayerNorm(width, 1e-6),
                mlp=_module(fc1=nn.Linear(width, 96), fc2=nn.Linear(96, width)),
                ls2=_Gamma(width),
            )
            for _ in range(3)
        )
        self.add_module("fc_norm" if averages else "norm", nn.LayerNorm(width, 1e-6))
        self.head = nn.Linear(width, 10)

    def forward(self, pixels):
        assert pixels.shape[2:] == self.image
        x = self.patch_embed.proj(pixels).flatten(2).mT
        leading = [
            each.expand(len(x), -1, -1) for each in (self.cls_token, self.reg_token) if each is not None
        ]
        count = sum(each.shape[1] for each in leading)
        x = (
            torch.cat([*leading, x + self.pos_embed], 1)
            if count > 1
            else torch.cat([*leading, x], 1) + self.pos_embed
        )
        for block in self.blocks:
            q, k, v = (_heads(each, self.heads) for each in block.attn.qkv(block.norm1(x)).chunk(3, -1))
            mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
            x = x + block.attn.proj(mixed) * block.ls1.gamma
            x = x + block.mlp.fc2(functional.gelu(block.mlp.fc1(block.norm2(x)))) * block.ls2.gamma
        return self.head(self.fc_norm(x[:, count:].mean(1)) if self.averages else self.norm(x)[:, 0])

"""The models, with random weights, and the work that each engine does on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

ENCODER, DECODER, UNGROUPED = "encoder", "decoder", "ungrouped"
DTYPES = {
    ENCODER: ("fp16", torch.float16),
    DECODER: ("bf16", torch.bfloat16),
    UNGROUPED: ("fp16", torch.float16),
}
TEMPERATURE, TOP_P = 0.8, 0.9

Batch = tuple[np.ndarray, np.ndarray]
"""Ids and their mask."""


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    lengths: tuple[int, ...]
    """Of each row, or of each prompt."""
    steps: int = 0
    """Tokens to decode, one a call, after the prompts have been read untimed."""
    samples: bool = False
    """Whether tokens are drawn with `TOP_P`, in place of taking the likeliest."""
    fresh_batches: int = 0
    """If set, each pass has this many batches, of ever more rows, drawn anew from `lengths`."""

    @property
    def calls(self) -> int:
        """In one pass."""
        return self.steps or self.fresh_batches or 1

    def inputs(self, vocab: int) -> Batch:
        """The last `steps` columns are what every engine's decoding is fed."""
        return _batch(np.array(self.lengths) + self.steps, vocab)

    def passes(self, vocab: int) -> Iterator[list[Batch]]:
        """An encoder's batches. Every engine gets the same ones, in the same order."""
        if not self.fresh_batches:
            yield from repeat([self.inputs(vocab)])
        random = np.random.default_rng(1)
        sizes = np.linspace(1, len(self.lengths), self.fresh_batches, dtype=int)
        while True:
            yield [_batch(random.choice(self.lengths, rows), vocab) for rows in sizes]


def _batch(lengths: np.ndarray, vocab: int) -> Batch:
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    return mask * np.random.default_rng(0).integers(2, vocab, mask.shape), mask


def workloads(small: bool) -> list[Workload]:
    length, rows, many, long, steps = (16, 4, 12, 48, 4) if small else (128, 32, 256, 2048, 64)
    drawn = np.random.default_rng(0).lognormal(3.7, 0.6, many).clip(6, 128) * length // 128
    ragged = tuple(max(1, int(each)) for each in drawn)
    held = 2 * long
    return [
        Workload(f"BERT 1x{length}", ENCODER, (length,)),
        Workload(f"BERT {rows}x{length}", ENCODER, (length,) * rows),
        Workload(f"BERT ragged {many}", ENCODER, ragged),
        Workload("BERT fresh shapes", ENCODER, ragged[: 2 * rows], fresh_batches=steps),
        Workload(f"Llama prefill {long}", DECODER, (long,)),
        Workload("Llama decoding 1", DECODER, (length,), steps),
        Workload(f"Llama decoding {rows}", DECODER, (length,) * rows, steps),
        Workload(f"Llama top-p {rows}", DECODER, (length,) * rows, steps, samples=True),
        Workload(f"Llama {rows // 4} at {held}", DECODER, (held - steps,) * (rows // 4), steps),
        Workload(f"Ungrouped 1 at {held}", UNGROUPED, (held - steps,), steps),
    ]


def config_of(model: str, small: bool) -> Any:
    """BERT-base, the shape of Llama 3.2 1B, or a smaller Llama in which each head has its own keys."""
    keys = "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size"
    large = {
        ENCODER: (768, 12, 12, 3072, 30522),
        DECODER: (2048, 16, 32, 8192, 128256),
        UNGROUPED: (1024, 12, 16, 2816, 32000),
    }
    sizes = dict(zip(keys, (64, 2, 4, 128, 200) if small else large[model], strict=True))
    if model == ENCODER:
        return transformers.BertConfig(**sizes)
    group = 1 if model == UNGROUPED else 2 if small else 4
    return transformers.LlamaConfig(
        **sizes,
        num_key_value_heads=sizes["num_attention_heads"] // group,
        max_position_embeddings=4096,
        tie_word_embeddings=True,
    )


def save_model(model: str, small: bool, device: str, folder: Path) -> None:
    torch.manual_seed(0)
    with torch.device(device):
        kind = transformers.BertModel if model == ENCODER else transformers.LlamaForCausalLM
        kind(config_of(model, small)).to(DTYPES[model][1]).save_pretrained(folder)


def least_work(workload: Workload, config: Any) -> tuple[float, float]:
    """The FLOPs and the bytes read that one call cannot do without. Padding counts for nothing."""
    width, layers, is_decoder = config.hidden_size, config.num_hidden_layers, workload.model != ENCODER
    kv_width = width * config.num_key_value_heads // config.num_attention_heads if is_decoder else width
    matrices = layers * width * (2 * width + 2 * kv_width + (2 + is_decoder) * config.intermediate_size)
    head, lengths = is_decoder * width * config.vocab_size, np.array(workload.lengths, float)
    if workload.steps:
        cached = (lengths + workload.steps / 2).sum()
        flops = 2 * (matrices + head) * len(lengths) + 4 * layers * width * cached
        return flops, 2 * (matrices + head + 2 * layers * kv_width * cached)
    pairs = (lengths**2).sum() / (1 + is_decoder)
    # A decoder's last layer needs its feed-forward network at the last token only.
    spared = is_decoder * width * (width + 3 * config.intermediate_size)
    flops = 2 * (matrices - spared) * lengths.sum() + 2 * head * len(lengths) + 4 * layers * width * pairs
    return flops / (2 if workload.fresh_batches else 1), 2 * (matrices + head)  # those average half the rows

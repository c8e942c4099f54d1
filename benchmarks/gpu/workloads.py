"""The models, with random weights, and the work that each engine does on them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

ENCODER, DECODER = "encoder", "decoder"
DTYPES = {ENCODER: ("fp16", torch.float16), DECODER: ("bf16", torch.bfloat16)}


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    lengths: tuple[int, ...]
    """Of each row, or of each prompt."""
    steps: int = 0
    """Tokens to decode, one a call, after the prompts have been read untimed."""

    def inputs(self, vocab: int) -> tuple[np.ndarray, np.ndarray]:
        """Ids and their mask. The last `steps` columns are what every engine's decoding is fed."""
        lengths = np.array(self.lengths)[:, None] + self.steps
        mask = (np.arange(lengths.max()) < lengths).astype(np.int64)
        return mask * np.random.default_rng(0).integers(2, vocab, mask.shape), mask


def workloads(small: bool) -> list[Workload]:
    length, rows, many, long, steps = (16, 4, 12, 48, 4) if small else (128, 32, 256, 2048, 64)
    ragged = np.random.default_rng(0).lognormal(3.7, 0.6, many).clip(6, 128) * length // 128
    return [
        Workload(f"BERT 1x{length}", ENCODER, (length,)),
        Workload(f"BERT {rows}x{length}", ENCODER, (length,) * rows),
        Workload(f"BERT ragged {many}", ENCODER, tuple(max(1, int(each)) for each in ragged)),
        Workload(f"Llama prefill {long}", DECODER, (long,)),
        Workload("Llama decoding 1", DECODER, (length,), steps),
        Workload(f"Llama decoding {rows}", DECODER, (length,) * rows, steps),
    ]


def config_of(model: str, small: bool) -> Any:
    """BERT-base, or the shape of Llama 3.2 1B."""
    tiny = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    sizes = tiny | {"vocab_size": 200} if small else {}
    if model == ENCODER:
        return transformers.BertConfig(**sizes)
    large = {
        "hidden_size": 2048,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "intermediate_size": 8192,
    }
    return transformers.LlamaConfig(
        **(sizes or large | {"vocab_size": 128256}),
        num_key_value_heads=2 if small else 8,
        max_position_embeddings=2048,
        tie_word_embeddings=True,
    )


def save_model(model: str, small: bool, device: str, folder: Path) -> None:
    torch.manual_seed(0)
    with torch.device(device):
        kind = transformers.BertModel if model == ENCODER else transformers.LlamaForCausalLM
        kind(config_of(model, small)).to(DTYPES[model][1]).save_pretrained(folder)


def least_work(workload: Workload, config: Any) -> tuple[float, float]:
    """The FLOPs and the bytes read that one call cannot do without. Padding counts for nothing."""
    width, layers, is_decoder = config.hidden_size, config.num_hidden_layers, workload.model == DECODER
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
    return flops, 2 * (matrices + head)

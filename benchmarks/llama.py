"""llama.cpp as a peer. `python -m benchmarks.llama MODEL FOLDER` writes SmolLM2's GGUF files."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

KINDS = ("F32", "BF16", "Q8_0", "Q4_0")
_MAX_TOKENS = 512


def write_gguf(model: Path, path: Path, kind: str) -> None:
    """Every matrix gets that type, so that a 4-bit file is no larger than blockc's."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads((model / "config.json").read_bytes())
    writer = gguf.GGUFWriter(path, "llama")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    ids, controls = range(config["vocab_size"]), tokenizer.get_added_tokens_decoder()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([tokenizer.id_to_token(x) for x in ids])
    writer.add_token_types([gguf.TokenType["CONTROL" if x in controls else "NORMAL"] for x in ids])
    gguf.SpecialVocab(model, load_merges=True).add_to_gguf(writer)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(model / "model.safetensors").items():
        x = tensor.float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring channels
            x = x.reshape(-1, 2, half, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        own = gguf.GGMLQuantizationType[kind if x.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(x, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Llama:
    """Through the C interface, which takes several sequences at once and samples without Python."""

    def __init__(self, path: Path, threads: int) -> None:
        import llama_cpp

        self._c = c = llama_cpp
        self._silent = c.llama_log_callback(lambda *_: None)
        c.llama_log_set(self._silent, None)
        c.llama_backend_init()
        self._model = c.llama_model_load_from_file(bytes(path), c.llama_model_default_params())
        self._vocab = c.llama_vocab_n_tokens(c.llama_model_get_vocab(self._model))
        self._threads = threads
        self._batch = c.llama_batch_init(_MAX_TOKENS, 0, 1)
        self._context = self._shape = None

    def _reset(self, rows: int, length: int) -> None:
        c = self._c
        if self._shape != (rows, length):
            if self._context:
                c.llama_free(self._context)
            settings = c.llama_context_default_params()
            settings.n_seq_max = rows
            settings.n_ctx = rows * -(-length // 256) * 256
            settings.n_threads = settings.n_threads_batch = self._threads
            self._context = c.llama_init_from_model(self._model, settings)
            self._shape = rows, length
        c.llama_memory_clear(c.llama_get_memory(self._context), False)

    def _decode(self, tokens: list[tuple[int, int, int, bool]]) -> None:
        """Each is an id, a row, a position, and whether its logits are wanted."""
        batch = self._batch
        batch.n_tokens = len(tokens)
        for at, (token, row, position, is_read) in enumerate(tokens):
            batch.token[at] = token
            batch.n_seq_id[at] = 1
            batch.seq_id[at][0] = row
            batch.pos[at] = position
            batch.logits[at] = is_read
        if self._c.llama_decode(self._context, batch):
            raise SystemExit("llama.cpp could not decode a batch")

    def stream(self, prompts: list[list[int]], count: int, top_p: float | None) -> Iterator[list[int]]:
        c = self._c
        length = len(prompts[0])
        self._reset(len(prompts), length + count)
        sampler = c.llama_sampler_chain_init(c.llama_sampler_chain_default_params())
        greedy = top_p is None
        for part in (
            [c.llama_sampler_init_greedy()]
            if greedy
            else [c.llama_sampler_init_top_p(top_p, 1), c.llama_sampler_init_dist(0)]
        ):
            c.llama_sampler_chain_add(sampler, part)
        chosen = []
        for row, prompt in enumerate(prompts):
            tokens = [(token, row, at, at == length - 1) for at, token in enumerate(prompt)]
            for start in range(0, length, _MAX_TOKENS):
                self._decode(tokens[start : start + _MAX_TOKENS])
            chosen.append(c.llama_sampler_sample(sampler, self._context, -1))
        yield chosen
        for position in range(length, length + count - 1):
            self._decode([(token, row, position, True) for row, token in enumerate(chosen)])
            chosen = [c.llama_sampler_sample(sampler, self._context, row) for row in range(len(chosen))]
            yield chosen
        c.llama_sampler_free(sampler)

    def logits(self, row: list[int]) -> np.ndarray:
        self._reset(1, len(row))
        self._decode([(token, 0, at, True) for at, token in enumerate(row)])
        return np.ctypeslib.as_array(self._c.llama_get_logits(self._context), (len(row), self._vocab)).copy()


if __name__ == "__main__":
    for each in KINDS:
        write_gguf(Path(sys.argv[1]), Path(sys.argv[2], f"{each}.gguf"), each)

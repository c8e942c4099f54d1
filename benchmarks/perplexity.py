"""Each engine's perplexity on the same rows of tokens, through its own interface."""

import json
from pathlib import Path

import numpy as np

Rows = list[list[int]]


def _log_likelihoods(logits: np.ndarray, row: list[int]) -> np.ndarray:
    shifted = logits[: len(row) - 1] - logits[: len(row) - 1].max(axis=1, keepdims=True)
    return shifted[np.arange(len(shifted)), row[1:]] - np.log(np.exp(shifted).sum(axis=1))


def _perplexity(by_row: list) -> float:
    return float(np.exp(-np.concatenate(by_row).mean(dtype=np.float64)))


def of_blockc(bundle: Path, rows: Rows) -> float:
    import blockc

    engine = blockc.load(bundle)
    return _perplexity([_log_likelihoods(engine.run(input_ids=[row])["logits"][0], row) for row in rows])


def of_ctranslate2(folder: Path, rows: Rows, compute_type: str) -> float:
    import ctranslate2

    generator = ctranslate2.Generator(str(folder), compute_type=compute_type)
    vocabulary = json.loads((folder / "vocabulary.json").read_bytes())
    return _perplexity([generator.score_batch([[vocabulary[x] for x in row]])[0].log_probs for row in rows])


def of_genai(folder: Path, rows: Rows) -> float:
    """A token at a time, since its graph gives the last token's logits only."""
    import onnxruntime_genai as genai

    model, by_row = genai.Model(str(folder)), []
    for row in rows:
        options = genai.GeneratorParams(model)
        options.set_search_options(max_length=len(row) + 1)
        generator, logits = genai.Generator(model, options), []
        for token in row:
            generator.append_tokens([token])
            logits.append(np.array(generator.get_output("logits")).reshape(-1))
        by_row.append(_log_likelihoods(np.stack(logits), row))
    return _perplexity(by_row)


def of_llama(path: Path, rows: Rows, threads: int) -> float:
    from benchmarks.llama import Llama

    model = Llama(path, threads)
    return _perplexity([_log_likelihoods(model.logits(row), row) for row in rows])

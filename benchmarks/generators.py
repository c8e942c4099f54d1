"""How each engine runs a decoder. For each step, each yields the token of every row."""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peers import load_blockc

Prompts = list[list[int]]
Stream = Callable[[Prompts, int, float | None], Iterator[list[int]]]
"""Takes prompts of one length, the number of steps, and any top-p."""


class Timed(NamedTuple):
    tokens: list[list[int]]
    first: float
    each: float
    """Seconds to the first step's tokens, and for each further step."""


def timed(start: Callable[..., Stream], *arguments: Any) -> Callable[[Any], Timed]:
    """For a `Worker`."""
    stream = start(*arguments)

    def run(request: Any) -> Timed:
        began = time.perf_counter()
        tokens, times = zip(*((step, time.perf_counter()) for step in stream(*request)), strict=True)
        return Timed(list(tokens), times[0] - began, (times[-1] - times[0]) / (len(times) - 1))

    return run


def start_blockc(bundle: Path, threads: int) -> Stream:
    engine = load_blockc(bundle, threads)

    def stream(prompts: Prompts, count: int, top_p: float | None) -> Iterator[list[int]]:
        sampling = {"temperature": 1.0, "top_p": top_p, "seed": 0} if top_p else {}
        tokens = engine.stream(prompts, count, ignore_eos=True, **sampling)
        return ([next(tokens).id for _ in prompts] for _ in range(count))

    return stream


def start_llama(path: Path, threads: int) -> Stream:
    from benchmarks.llama import Llama

    return Llama(path, threads).stream


def start_transformers(model: str, threads: int) -> Stream:
    """Greedy only."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    decoder = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    @torch.inference_mode()
    def stream(prompts: Prompts, count: int, top_p: None) -> Iterator[list[int]]:
        ids, cache = torch.tensor(prompts), None
        for _ in range(count):
            outputs = decoder(ids, cache=cache, logits_to_keep=1)
            cache = outputs.past_key_values
            ids = outputs.logits.argmax(-1)
            yield ids[:, 0].tolist()

    return stream


def start_genai(folder: Path, threads: int) -> Stream:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def stream(prompts: Prompts, count: int, top_p: float | None) -> Iterator[list[int]]:
        options = genai.GeneratorParams(model)
        length = len(prompts[0]) + count
        sampling = {"do_sample": True, "top_p": top_p, "top_k": 0} if top_p else {"do_sample": False}
        options.set_search_options(batch_size=len(prompts), min_length=length, max_length=length, **sampling)
        generator = genai.Generator(model, options)
        generator.append_tokens(prompts)
        for _ in range(count):
            generator.generate_next_token()
            yield generator.get_next_tokens().tolist()

    return stream


def start_ctranslate2(folder: Path, threads: int, compute_type: str = "float32") -> Stream:
    import ctranslate2

    generator = ctranslate2.Generator(str(folder), compute_type=compute_type, intra_threads=threads)
    vocabulary = json.loads((folder / "vocabulary.json").read_bytes())

    def stream(prompts: Prompts, count: int, top_p: float | None) -> Iterator[list[int]]:
        sampling = {"sampling_topk": 0, "sampling_topp": top_p} if top_p else {}
        words = [[vocabulary[token] for token in prompt] for prompt in prompts]
        steps = generator.generate_tokens(words, max_length=count, end_token=[], **sampling)
        # To its end, so that its thread is not left running.
        return ([step.token_id for step in each] for each in zip(*[steps] * len(prompts), strict=True))

    return stream

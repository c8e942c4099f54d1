"""How each engine runs a decoder. Each yields greedy tokens as it finds them."""

import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Stream = Callable[[list[int], int], Iterator[int]]


def timed(start: Callable[..., Stream], *arguments: Any) -> Callable[[Any], tuple[list[int], float, float]]:
    """For a `Worker`. It gives the tokens, the seconds to the first, and the seconds for each other one."""
    stream = start(*arguments)

    def run(request: Any) -> tuple[list[int], float, float]:
        began = time.perf_counter()
        tokens, times = zip(*((token, time.perf_counter()) for token in stream(*request)), strict=True)
        return list(tokens), times[0] - began, (times[-1] - times[0]) / (len(times) - 1)

    return run


def start_blockc(bundle: Path, threads: int) -> Stream:
    import blockc

    engine = blockc.load(bundle, threads=threads)
    return lambda prompt, count: (token.id for token in engine.stream([prompt], count, ignore_eos=True))


def start_transformers(model: str, threads: int) -> Stream:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    decoder = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    @torch.inference_mode()
    def stream(prompt: list[int], count: int) -> Iterator[int]:
        cache = None
        for _ in range(count):
            outputs = decoder(torch.tensor([prompt]), cache=cache, logits_to_keep=1)
            cache, prompt = outputs.past_key_values, [int(outputs.logits.argmax())]
            yield prompt[0]

    return stream


def start_genai(folder: Path, threads: int) -> Stream:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def stream(prompt: list[int], count: int) -> Iterator[int]:
        options = genai.GeneratorParams(model)
        options.set_search_options(max_length=len(prompt) + count, do_sample=False)
        generator = genai.Generator(model, options)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return stream


def start_ctranslate2(folder: Path, threads: int, compute_type: str = "float32") -> Stream:
    import ctranslate2

    generator = ctranslate2.Generator(str(folder), compute_type=compute_type, intra_threads=threads)
    vocabulary = json.loads((folder / "vocabulary.json").read_bytes())

    def stream(prompt: list[int], count: int) -> Iterator[int]:
        steps = generator.generate_tokens(
            [vocabulary[token] for token in prompt], max_length=count, end_token=[]
        )
        return (step.token_id for step in steps)

    return stream

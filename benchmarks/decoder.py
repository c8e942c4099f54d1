"""SmolLM2-135M-Instruct in fp32: blockc beside its peers. Run `make bench`."""

import argparse
import random
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import generators
from benchmarks.harness import Round, Start, Worker, run_python, typical_seconds

MODEL, REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
)
FOLDER = Path("build/bench/decoder")
OURS, ORACLE = "blockc", "transformers"
PROMPT_TOKENS, NEW_TOKENS = 256, 65
TEXT = "A compiler reads a program, checks what it means, and writes another that does the same work sooner. "


def build(model: Path) -> None:
    run_python("blockc", "import", model, "-o", FOLDER / "spec.yaml", "--force")
    run_python("blockc", "compile", FOLDER / "spec.yaml", "--target", "cpu", "-o", FOLDER / "blockc")
    run_python("benchmarks.peers", "convert_ctranslate2", model, FOLDER)
    # Without this option it would compute logits for the whole prompt, and be a weak peer.
    options = "-p", "fp32", "-e", "cpu", "--extra_options", "prune_lm_head=true", "hf_token=false"
    run_python(
        "onnxruntime_genai.models.builder",
        "-i",
        model,
        "-o",
        FOLDER / "genai",
        "-c",
        FOLDER / "cache",
        *options,
    )


def engines(model: Path, threads: int) -> dict[str, Start]:
    starts = {
        OURS: (generators.start_blockc, FOLDER / "blockc"),
        ORACLE: (generators.start_transformers, str(model)),
        "onnxruntime-genai": (generators.start_genai, FOLDER / "genai"),
        "CTranslate2": (generators.start_ctranslate2, FOLDER / "ctranslate2"),
    }
    return {name: partial(generators.timed, *start, threads) for name, start in starts.items()}


def measure(starts: dict[str, Start], prompt: list[int], restarts: int, rounds: int) -> tuple[Round, Round]:
    """Each engine's seconds to the first token, and for each further one."""
    firsts, others, request = [], [], (prompt, NEW_TOKENS)
    for _ in range(restarts):
        with ExitStack() as stack:
            workers = {name: stack.enter_context(Worker(start)) for name, start in starts.items()}
            tokens = {name: worker.turn(request)[0][0] for name, worker in workers.items()}
            if wrong := [name for name in tokens if tokens[name] != tokens[ORACLE]]:
                raise SystemExit(f"{wrong} generate other tokens than transformers: {tokens}")
            for _ in range(rounds):
                turns = {
                    name: workers[name].turn(request)[0]
                    for name in random.sample(list(workers), len(workers))
                }
                firsts.append({name: turns[name][1] for name in workers})
                others.append({name: turns[name][2] for name in workers})
    return typical_seconds(firsts), typical_seconds(others)


def report(first: Round, each: Round) -> None:
    print("| | first token, ms | tokens/s |\n| --- | ---: | ---: |")
    for name in first:
        print(f"| {name} | {first[name] * 1e3:.0f} | {1 / each[name]:.1f} |")
    ratios = [
        min(time for name, time in times.items() if name != OURS) / times[OURS] for times in (first, each)
    ]
    print(f"| **speed-up over the fastest peer** | {ratios[0]:.2f} | {ratios[1]:.2f} |\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--restarts", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=4, help="after each restart")
    parser.add_argument("--builds", type=int, default=1, help="0 reuses the last build")
    options = parser.parse_args()

    model, *_ = (Path(hf_hub_download(MODEL, name, revision=REVISION)).parent for name in FILES)
    if options.builds:
        build(model)
    prompt = Tokenizer.from_file(str(model / "tokenizer.json")).encode(TEXT * 20).ids[:PROMPT_TOKENS]
    report(*measure(engines(model, options.threads), prompt, options.restarts, options.rounds))
    print(f"{options.threads} threads, {len(prompt)} tokens in and {NEW_TOKENS} out.")
    print(
        ", ".join(f"{name} {version(name)}" for name in ("transformers", "onnxruntime-genai", "ctranslate2"))
    )


if __name__ == "__main__":
    main()

"""SmolLM2-135M-Instruct in fp32, int8 and int4: blockc beside its peers. Run `make bench`."""

import argparse
import platform
import random
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import generators, perplexity, results
from benchmarks.harness import Round, Start, Worker, run_python, typical_seconds
from benchmarks.text import paragraphs

MODEL, REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
)
FOLDER = results.FOLDER / "SmolLM2"
OURS, ORACLE, GENAI, CT2 = "blockc", "transformers", "onnxruntime-genai", "CTranslate2"
PROMPT_TOKENS, NEW_TOKENS, SCORED_TOKENS = 256, 65, 4096


def build(model: Path) -> None:
    run_python("blockc", "import", model, "-o", FOLDER / "spec.yaml", "--force")
    for name in ("fp32", "int8", "int4"):
        options = [] if name == "fp32" else ["--quantize", name]
        run_python(
            "blockc", "compile", FOLDER / "spec.yaml", "--target", "cpu", "-o", FOLDER / name, *options
        )
    run_python("benchmarks.peers", "convert_ctranslate2", model, FOLDER)
    # Without this option it would compute logits for the whole prompt, and be a weak peer.
    options = "-e", "cpu", "-c", FOLDER / "cache", "--extra_options", "prune_lm_head=true", "hf_token=false"
    for name in ("fp32", "int4"):
        run_python(
            "onnxruntime_genai.models.builder",
            "-i",
            model,
            "-o",
            FOLDER / f"genai-{name}",
            "-p",
            name,
            *options,
        )


def engines(model: Path, threads: int) -> dict[str, Start]:
    starts = {
        OURS: (generators.start_blockc, FOLDER / "fp32"),
        ORACLE: (generators.start_transformers, str(model)),
        GENAI: (generators.start_genai, FOLDER / "genai-fp32"),
        CT2: (generators.start_ctranslate2, FOLDER / "ctranslate2"),
        f"{OURS}, int8": (generators.start_blockc, FOLDER / "int8"),
        f"{CT2}, int8": (partial(generators.start_ctranslate2, compute_type="int8"), FOLDER / "ctranslate2"),
        f"{OURS}, int4": (generators.start_blockc, FOLDER / "int4"),
        f"{GENAI}, int4": (generators.start_genai, FOLDER / "genai-int4"),
    }
    return {name: partial(generators.timed, *start, threads) for name, start in starts.items()}


def rises(rows: perplexity.Rows) -> dict[str, float]:
    """In perplexity, relative to fp32."""
    exact = perplexity.of_blockc(FOLDER / "fp32", rows)
    if abs(perplexity.of_ctranslate2(FOLDER / "ctranslate2", rows, "float32") / exact - 1) > 1e-3:
        raise SystemExit("two fp32 engines differ in perplexity, so it is not measured alike")
    found = {
        f"{OURS}, int8": perplexity.of_blockc(FOLDER / "int8", rows),
        f"{CT2}, int8": perplexity.of_ctranslate2(FOLDER / "ctranslate2", rows, "int8"),
        f"{OURS}, int4": perplexity.of_blockc(FOLDER / "int4", rows),
        f"{GENAI}, int4": perplexity.of_genai(FOLDER / "genai-int4", rows),
    }
    print(f"Perplexity in fp32: {exact:.2f}, on {sum(map(len, rows)):,} tokens.\n")
    return {name: each / exact - 1 for name, each in found.items()}


def measure(
    starts: dict[str, Start], prompt: list[int], restarts: int, rounds: int, note: Callable[[], None]
) -> tuple[Round, Round]:
    """Each engine's seconds to the first token, and for each further one."""
    firsts, others, request = [], [], (prompt, NEW_TOKENS)
    for _ in range(restarts):
        note()
        with ExitStack() as stack:
            workers = {name: stack.enter_context(Worker(start)) for name, start in starts.items()}
            tokens = {name: worker.turn(request)[0][0] for name, worker in workers.items()}
            if wrong := [name for name in tokens if ", int" not in name and tokens[name] != tokens[ORACLE]]:
                raise SystemExit(f"{wrong} generate other tokens than transformers: {tokens}")
            for _ in range(rounds):
                turns = {
                    name: workers[name].turn(request)[0]
                    for name in random.sample(list(workers), len(workers))
                }
                firsts.append({name: turns[name][1] for name in workers})
                others.append({name: turns[name][2] for name in workers})
    return typical_seconds(firsts), typical_seconds(others)


def report(first: Round, each: Round, rise: dict[str, float]) -> None:
    print("| | first token, ms | tokens/s | rise in perplexity |\n| --- | ---: | ---: | ---: |")
    for name in first:
        loss = f"{rise[name]:.1%}" if name in rise else ""
        print(f"| {name} | {first[name] * 1e3:.0f} | {1 / each[name]:.1f} | {loss} |")
    print()


def targets(first: Round, each: Round, rise: dict[str, float]) -> list[results.Row]:
    middle = [PROMPT_TOKENS + NEW_TOKENS // 2]

    def decoding(kind: str, peer: str, target: float, most_rise: float = 0.0) -> results.Row:
        ours, theirs = (name if kind == "fp32" else f"{name}, {kind}" for name in (OURS, peer))
        accuracy = f"perplexity {rise[ours]:+.1%} against {rise[theirs]:+.1%}" if ours in rise else ""
        timed = FOLDER / kind, middle, each[ours], True
        return results.Row(
            f"SmolLM2 {kind}, decoding",
            peer,
            each[theirs] / each[ours],
            target,
            timed,
            accuracy,
            rise.get(ours, 0) <= most_rise,
        )

    peer, timed = (
        min((ORACLE, GENAI, CT2), key=first.get),
        (FOLDER / "fp32", [PROMPT_TOKENS], first[OURS], False),
    )
    return [
        results.Row("SmolLM2 fp32, first token", peer, first[peer] / first[OURS], 1.0, timed),
        decoding("fp32", min((GENAI, CT2), key=each.get), 1.15),
        decoding("int8", CT2, 1.5, 0.01),
        decoding("int4", GENAI, 1.0, rise[f"{GENAI}, int4"] / 2),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--restarts", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=4, help="after each restart")
    parser.add_argument("--builds", type=int, default=1, help="0 reuses the last build")
    options = parser.parse_args()

    model, *_ = (Path(hf_hub_download(MODEL, name, revision=REVISION)).parent for name in FILES)
    if options.builds:
        build(model)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    ids = tokenizer.encode("\n\n".join(paragraphs())).ids
    rows = [ids[start : start + PROMPT_TOKENS] for start in range(0, SCORED_TOKENS, PROMPT_TOKENS)]
    prompt = rows[0]
    note = partial(results.note_limits, options.threads, limits := [])
    first, each = measure(engines(model, options.threads), prompt, options.restarts, options.rounds, note)
    report(first, each, rise := rises(rows))
    results.save("decoder", targets(first, each, rise), options.threads, limits)
    print(
        f"Python {platform.python_version()}, {options.threads} threads, "
        f"{len(prompt)} tokens in and {NEW_TOKENS} out."
    )
    print(
        ", ".join(f"{name} {version(name)}" for name in ("transformers", "onnxruntime-genai", "ctranslate2"))
    )


if __name__ == "__main__":
    main()

"""SmolLM2-135M-Instruct in fp32, int8 and int4: blockc beside its peers. Run `make bench`."""

import argparse
import platform
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import generators, llama, perplexity, results
from benchmarks.harness import Round, Start, Worker, limit_to_avx2, run_python, typical_seconds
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
OURS, ON_CPU, ORACLE = "blockc", "blockc on `cpu`", "transformers, fp32"
GENAI, CT2, LLAMA = "onnxruntime-genai", "CTranslate2", "llama.cpp"
KINDS = ("fp32", "int8", "int4")
SCORED_ROWS, SCORED_TOKENS = 16, 256


class Workload(NamedTuple):
    rows: int
    prompt: int
    steps: int
    top_p: float | None = None

    def __str__(self) -> str:
        return f"{self.rows} row{'s' * (self.rows > 1)}" + (", top-p" if self.top_p else "")


SINGLE = Workload(1, 256, 65)
WORKLOADS = [
    each._replace(top_p=top_p)
    for each in (SINGLE, Workload(8, 64, 33), Workload(32, 64, 17))
    for top_p in (None, 0.9)
]
Times = dict[Workload, Round]


def build(model: Path) -> None:
    run_python("blockc", "import", model, "-o", FOLDER / "spec.yaml", "--force")
    for target, prefix in (("native", ""), ("cpu", "cpu-")):
        for kind in KINDS:
            options = "--target", target, *([] if kind == "fp32" else ["--quantize", kind])
            run_python("blockc", "compile", FOLDER / "spec.yaml", "-o", FOLDER / f"{prefix}{kind}", *options)
    run_python("benchmarks.llama", model, FOLDER)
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
    files = dict(zip(("fp32", "bf16", "int8", "int4"), llama.KINDS, strict=True))
    starts = {
        **{f"{OURS}, {kind}": (generators.start_blockc, FOLDER / kind) for kind in KINDS},
        **{f"{ON_CPU}, {kind}": (generators.start_blockc, FOLDER / f"cpu-{kind}") for kind in KINDS},
        **{f"{LLAMA}, {kind}": (generators.start_llama, FOLDER / f"{x}.gguf") for kind, x in files.items()},
        **{
            f"{GENAI}, {kind}": (generators.start_genai, FOLDER / f"genai-{kind}")
            for kind in ("fp32", "int4")
        },
        f"{CT2}, fp32": (generators.start_ctranslate2, FOLDER / "ctranslate2"),
        f"{CT2}, int8": (partial(generators.start_ctranslate2, compute_type="int8"), FOLDER / "ctranslate2"),
        ORACLE: (generators.start_transformers, str(model)),
    }
    return {name: partial(generators.timed, *start, threads) for name, start in starts.items()}


def rises(rows: perplexity.Rows, threads: int) -> dict[str, float]:
    """In perplexity, relative to fp32."""
    exact = perplexity.of_blockc(FOLDER / "fp32", rows)
    if abs(perplexity.of_llama(FOLDER / "F32.gguf", rows, threads) / exact - 1) > 1e-3:
        raise SystemExit("two fp32 engines differ in perplexity, so it is not measured alike")
    found = {
        f"{CT2}, int8": perplexity.of_ctranslate2(FOLDER / "ctranslate2", rows, "int8"),
        f"{GENAI}, int4": perplexity.of_genai(FOLDER / "genai-int4", rows),
    }
    for kind, file in (("int8", "Q8_0.gguf"), ("int4", "Q4_0.gguf")):
        found[f"{OURS}, {kind}"] = perplexity.of_blockc(FOLDER / kind, rows)
        found[f"{ON_CPU}, {kind}"] = perplexity.of_blockc(FOLDER / f"cpu-{kind}", rows)
        found[f"{LLAMA}, {kind}"] = perplexity.of_llama(FOLDER / file, rows, threads)
    print(f"Perplexity in fp32: {exact:.2f}, on {sum(map(len, rows)):,} tokens.\n")
    return {name: each / exact - 1 for name, each in found.items()}


def measure(
    starts: dict[str, Start], ids: list[int], restarts: int, rounds: int, note: Callable[[], None]
) -> tuple[Round, Times]:
    """Each engine's seconds to the first token of one row, and for each further step of each workload."""
    firsts, steps = [], {workload: [] for workload in WORKLOADS}
    for _ in range(restarts):
        note()
        with ExitStack() as stack:
            workers = {name: stack.enter_context(Worker(start)) for name, start in starts.items()}
            request = [ids[: SINGLE.prompt]], SINGLE.steps, None
            tokens = {name: worker.turn(request)[0].tokens for name, worker in workers.items()}
            if wrong := [name for name in tokens if "fp32" in name and tokens[name] != tokens[ORACLE]]:
                print(f"These generate other tokens than transformers: {', '.join(wrong)}.\n")
                if any(OURS in name for name in wrong):
                    raise SystemExit(1)
            del workers[ORACLE]
            for workload in WORKLOADS:
                prompts = [ids[row * workload.prompt :][: workload.prompt] for row in range(workload.rows)]
                names = [name for name in workers if workload == SINGLE or "int" in name.partition(",")[2]]
                for _ in range(rounds):
                    request = prompts, workload.steps, workload.top_p
                    turns = {
                        name: workers[name].turn(request)[0] for name in random.sample(names, len(names))
                    }
                    steps[workload].append({name: x.each for name, x in turns.items()})
                    firsts += [{name: x.first for name, x in turns.items()}] if workload == SINGLE else []
    return typical_seconds(firsts), {workload: typical_seconds(each) for workload, each in steps.items()}


def report(first: Round, steps: Times, rise: dict[str, float]) -> None:
    print(f"| tokens/s | {' | '.join(map(str, steps))} | first token, ms | rise in perplexity |")
    print(f"| --- |{' ---: |' * (len(steps) + 2)}")
    for name in first:
        rates = (f"{load.rows / each[name]:.0f}" if name in each else "" for load, each in steps.items())
        loss = f"{rise[name]:.2%}" if name in rise else ""
        print(f"| {name} | {' | '.join(rates)} | {first[name] * 1e3:.0f} | {loss} |")
    print()


def targets(first: Round, steps: Times, rise: dict[str, float]) -> Iterator[results.Row]:
    def row(
        work: str, kind: str, times: Round, target: float, load: Workload, peers: str = ""
    ) -> results.Row:
        ours = f"{OURS}, {kind}"
        peer = min(
            (name for name in times if name.endswith(peers or kind) and OURS not in name), key=times.get
        )
        is_step = times is not first
        lengths = [load.prompt + is_step * load.steps // 2] * load.rows
        bound = min(rise.get(f"{name}, {kind}", 0) for name in (ON_CPU, LLAMA))
        return results.Row(
            f"SmolLM2 {kind}, {work}",
            peer if peers else peer.partition(",")[0],
            times[peer] / times[ours],
            target,
            (FOLDER / kind, lengths, times[ours], is_step),
            f"perplexity {rise[ours]:+.2%} against {bound:+.2%}" if ours in rise else "",
            rise.get(ours, 0) <= bound,
        )

    yield row("first token", "fp32", first, 1.0, SINGLE)
    yield row(str(SINGLE), "fp32", steps[SINGLE], 2.2, SINGLE)
    yield row(str(SINGLE), "fp32", steps[SINGLE], 1.4, SINGLE, peers="bf16")
    for kind in KINDS[1:]:
        yield row("first token", kind, first, 2.0, SINGLE)
        yield from (row(str(load), kind, times, 2.0, load) for load, times in steps.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--restarts", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2, help="after each restart")
    parser.add_argument("--builds", type=int, default=1, help="0 reuses the last build")
    parser.add_argument("--avx2", action="store_true", help="only the engines that can be limited to AVX2")
    options = parser.parse_args()

    model, *_ = (Path(hf_hub_download(MODEL, name, revision=REVISION)).parent for name in FILES)
    if options.builds:
        build(model)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    ids = tokenizer.encode("\n\n".join(paragraphs())).ids
    rows = [ids[row * SCORED_TOKENS :][:SCORED_TOKENS] for row in range(SCORED_ROWS)]
    note = partial(results.note_limits, options.threads, limits := [])
    starts = engines(model, options.threads)
    if options.avx2:
        limit_to_avx2()
        starts = {name: x for name, x in starts.items() if GENAI not in name and ON_CPU not in name}
    first, steps = measure(starts, ids, options.restarts, options.rounds, note)
    rise = {} if options.avx2 else rises(rows, options.threads)
    report(first, steps, rise)
    results.save(
        "decoder-avx2" if options.avx2 else "decoder",
        list(targets(first, steps, rise)),
        options.threads,
        limits,
    )
    print(f"Python {platform.python_version()}, {options.threads} threads.")
    print(
        ", ".join(
            f"{name} {version(name)}" for name in ("transformers", "llama-cpp-python", GENAI, "ctranslate2")
        )
    )


if __name__ == "__main__":
    main()

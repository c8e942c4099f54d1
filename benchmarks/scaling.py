"""How cost grows with the length of the input, and with the number of experts. Run `make bench`."""

import argparse
import random
import re
import statistics
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import blockc
from benchmarks.harness import Worker, typical_seconds

SPECS, FOLDER = Path("specs"), Path("build/bench/scaling")
LENGTHS = (2048, 4096, 8192, 20480)
KINDS = {
    "sliding window": ("sliding-window", {}),
    "sliding window, causal": ("sliding-window", {"block.attention.causal": True}),
    "Longformer": ("longformer", {}),
    "BigBird": ("bigbird", {}),
    "linear": ("linear-attention", {"block.attention.causal": False}),
    "linear, causal": ("linear-attention", {}),
    "dense": ("sliding-window", {"block.attention.window": None}),
}
EXPERTS, EXPERT_TOKENS = (4, 32), (16, 128)
# The feed-forward is all but the whole model, so that nothing else hides its cost.
MIXTURE = {
    "embeddings": None,
    "head": None,
    "width": 512,
    "block.ffn.hidden": 1024,
    "block.attention.head_size": 16,
}


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def start(bundle: Path, shape: tuple[int, int], threads: int):
    """Its result is the working memory: the highest resident size so far, less that of the loaded engine."""
    engine = blockc.load(bundle, threads=threads)
    width = engine.signature.inputs["hidden_states"].shape[-1]
    states = np.random.default_rng(0).standard_normal((*shape, width), np.float32)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    loaded = resident("VmRSS")

    def run(_: object) -> int:
        engine.run(hidden_states=states)
        return resident("VmHWM") - loaded

    return run


def race(starts: dict, restarts: int, rounds: int) -> tuple[dict, dict]:
    """Seconds, and bytes."""
    timed, memory = [], {name: [] for name in starts}
    for _ in range(restarts):
        with ExitStack() as stack:
            workers = {name: stack.enter_context(Worker(each)) for name, each in starts.items()}
            for name, worker in workers.items():
                memory[name].append(max(worker.turn(None)[0] for _ in range(2)))
            timed += [
                {name: workers[name].turn(None)[1] for name in random.sample(list(workers), len(workers))}
                for _ in range(rounds)
            ]
    return typical_seconds(timed), {name: statistics.median(sizes) for name, sizes in memory.items()}


def built(name: str, spec: str, changes: dict, reuse: bool) -> Path:
    folder = FOLDER / re.sub(r"\W+", "-", name)
    return folder if reuse else blockc.compile(SPECS / f"{spec}.yaml", folder, target="cpu", set=changes).path


def plot(results: dict[str, tuple[dict, dict]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for panel, part, title, unit in zip(
        figure.subplots(1, 2), (0, 1), ("time, ms", "working memory, MB"), (1e3, 1e-6), strict=True
    ):
        for name, result in results.items():
            style = {"color": "black", "linestyle": "--"} if name == "dense" else {}
            panel.loglog(
                LENGTHS, [result[part][length] * unit for length in LENGTHS], marker=".", label=name, **style
            )
        panel.set_xticks(LENGTHS, [f"{length:,}" for length in LENGTHS])
        panel.set_xticks([], minor=True)
        panel.set(title=title, xlabel="tokens")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--restarts", type=int, default=2)
    parser.add_argument("--builds", type=int, default=1, help="0 reuses the last build")
    options = parser.parse_args()

    results, short, long = {}, LENGTHS[0], LENGTHS[-1]
    print(f"| | ms at {short:,} | at {long:,} | ratio | MB at {short:,} | at {long:,} | ratio |")
    print("| --- |" + " ---: |" * 6)
    for name, (spec, changes) in KINDS.items():
        bundle = built(name, spec, changes, reuse=not options.builds)
        starts = {length: partial(start, bundle, (1, length), options.threads) for length in LENGTHS}
        results[name] = race(starts, options.restarts, rounds=2 if name == "dense" else 10)
        cells = (
            f"{each[short] * unit:,.0f} | {each[long] * unit:,.0f} | {each[long] / each[short]:.1f}"
            for each, unit in zip(results[name], (1e3, 1e-6), strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    plot(results, FOLDER / "scaling.png")

    starts = {}
    for count in EXPERTS:
        changes = MIXTURE | {"block.ffn.experts.count": count, "limits.sequence": EXPERT_TOKENS[1]}
        bundle = built(f"{count} experts", "experts", changes, reuse=not options.builds)
        starts[count] = partial(start, bundle, EXPERT_TOKENS, options.threads)
    seconds, _ = race(starts, options.restarts, rounds=10)
    ratio = seconds[EXPERTS[1]] / seconds[EXPERTS[0]]
    times = ", ".join(f"{count} experts {seconds[count] * 1e3:.0f} ms" for count in EXPERTS)
    print(f"\n{times}: {ratio:.2f} times, on {options.threads} threads.")


if __name__ == "__main__":
    main()

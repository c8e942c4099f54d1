"""all-MiniLM-L6-v2 in fp32: blockc beside its peers. Run `make bench`."""

import argparse
import statistics
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
from huggingface_hub import snapshot_download

from benchmarks import peers
from benchmarks.harness import Inputs, Start, Worker, race, run_python, typical_seconds
from blockc.spec import read_spec

SPEC = Path(__file__).parents[1] / "specs" / "minilm.yaml"
FOLDER = Path("build/bench")
OURS, ORACLE, OPTIMISED = "blockc", "transformers", "ONNX Runtime, optimised graph"
ABLATION = "blockc, padding kept in the graph"
# Relative L2 from transformers. Any fp32 engine that computes the same model is far inside it.
SAME_OUTPUT = 1e-4


def workloads() -> dict[str, Inputs]:
    random = np.random.default_rng(0)
    ragged = np.clip(random.lognormal(3.7, 0.6, 32), 6, 128).astype(int)
    shapes = {
        "1x16": ([16], 16),
        "1x128": ([128], 128),
        "8x128": ([128] * 8, 128),
        "ragged": (ragged, ragged.max()),
    }
    batches = {}
    for name, (lengths, length) in shapes.items():
        mask = (np.arange(length) < np.array(lengths)[:, None]).astype(np.int64)
        ids = random.integers(1000, 30000, mask.shape) * mask
        batches[name] = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
    return batches


def build(model: str, repeats: int) -> None:
    run_python("benchmarks.peers", "export_torchscript", model, FOLDER)
    run_python("benchmarks.peers", "convert_ctranslate2", model, FOLDER)
    run_python("benchmarks.peers", "compile_with_padding", SPEC, FOLDER)
    pairs = [
        (
            run_python("blockc", "compile", SPEC, "--target", "cpu", "-o", FOLDER / "blockc"),
            run_python("benchmarks.peers", "export_dynamo", model, FOLDER),
            run_python("blockc", "validate", FOLDER / peers.DYNAMO, "--spec", SPEC),
        )
        for _ in range(repeats)
    ]
    ours, theirs, check = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"torch.onnx.export: {theirs:.1f} s; blockc compile, with check: {ours:.1f} s, {ours / theirs:.0%}; "
        f"blockc validate of that export: {check:.1f} s, {check / theirs:.0%}\n"
    )


def engines(model: str, threads: int) -> dict[str, Start]:
    return {
        OURS: partial(peers.start_blockc, FOLDER / "blockc", threads),
        ABLATION: partial(peers.start_blockc, FOLDER / "padded", threads),
        ORACLE: partial(peers.start_transformers, model, threads),
        "torch.onnx.export": partial(peers.start_onnxruntime, FOLDER / peers.DYNAMO, threads),
        "TorchScript export": partial(peers.start_onnxruntime, FOLDER / peers.TORCHSCRIPT, threads),
        OPTIMISED: partial(peers.start_onnxruntime, FOLDER / peers.OPTIMISED, threads),
        "OpenVINO": partial(peers.start_openvino, FOLDER / peers.TORCHSCRIPT, threads),
        "CTranslate2": partial(peers.start_ctranslate2, FOLDER / "ctranslate2", threads),
    }


def measure(
    starts: dict[str, Start], restarts: int, seconds: float
) -> tuple[dict[str, dict[str, float]], dict[str, float]]:
    """Median seconds by workload and engine, and each engine's largest error.

    Engines are restarted, because two processes of one engine differ by several percent.
    """
    samples = {workload: [] for workload in workloads()}
    errors = dict.fromkeys(starts, 0.0)
    for _ in range(restarts):
        with ExitStack() as stack:
            workers = {name: stack.enter_context(Worker(start)) for name, start in starts.items()}
            for workload, inputs in workloads().items():
                outputs, rounds = race(workers, inputs, seconds)
                samples[workload] += rounds
                real = inputs["attention_mask"] == 1
                for name, output in outputs.items():
                    error = np.linalg.norm((output - outputs[ORACLE])[real]) / np.linalg.norm(
                        outputs[ORACLE][real]
                    )
                    if not error < SAME_OUTPUT:
                        raise SystemExit(f"{name} differs from transformers by {error:.1e} on {workload}")
                    errors[name] = max(errors[name], error)
    return {workload: typical_seconds(rounds) for workload, rounds in samples.items()}, errors


def report(times: dict[str, dict[str, float]], errors: dict[str, float]) -> None:
    def row(*cells: str) -> None:
        print("| " + " | ".join(cells) + " |")

    row("ms per batch", *times, "error")
    row("---", *["---:"] * (len(times) + 1))
    for name, error in errors.items():
        row(name, *(f"{found[name] * 1e3:.1f}" for found in times.values()), f"{error:.0e}" if error else "")
    fastest = [
        min(t for name, t in found.items() if name not in (OURS, ABLATION)) / found[OURS]
        for found in times.values()
    ]
    row("**speed-up over the fastest peer**", *(f"{ratio:.2f}" for ratio in fastest), "")
    row(
        "**speed-up over the optimised graph**",
        *(f"{t[OPTIMISED] / t[OURS]:.2f}" for t in times.values()),
        "",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--restarts", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=12, help="for each workload after each restart")
    parser.add_argument("--builds", type=int, default=3, help="times to build; 0 reuses the last build")
    options = parser.parse_args()

    weights = read_spec(SPEC).written.weights
    files = ["*.json", "model.safetensors", "vocab.txt"]
    model = snapshot_download(weights.source, revision=weights.revision, allow_patterns=files)
    FOLDER.mkdir(parents=True, exist_ok=True)
    if options.builds:
        build(model, options.builds)

    report(*measure(engines(model, options.threads), options.restarts, options.seconds))
    ragged = workloads()["ragged"]["attention_mask"]
    print(f"\n{options.threads} threads. Ragged: {list(ragged.shape)}, {ragged.mean():.0%} real tokens.")
    print(
        ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "openvino", "ctranslate2"))
    )


if __name__ == "__main__":
    main()

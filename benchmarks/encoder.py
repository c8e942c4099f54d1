"""Three encoders, in fp32, bf16 and int8: blockc beside its peers. Run `make bench`."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks import peers, results
from benchmarks.harness import Inputs, Start, Worker, limit_to_avx2, race, run_python, typical_seconds
from benchmarks.text import paragraphs

MINILM_SPEC = Path(__file__).parents[1] / "specs" / "minilm.yaml"
MODELS = {
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"),
    "BERT-base": ("google-bert/bert-base-uncased", "86b5e0934494bd15c9632b12f734a8a67f723594"),
    "MPNet": ("sentence-transformers/all-mpnet-base-v2", "e8c3b32edf5434bc2275fc9bab85f82640a19130"),
}
OURS, ON_CPU, ORACLE = "blockc", "blockc on `cpu`", "transformers, fp32"
# The speed-ups that are aimed at: on a short or a ragged batch, and on a full one.
TARGETS = {"fp32": (1.35, 1.0), "bf16": (1.5, 1.1), "int8": (2.0, 1.15)}
# Relative L2 from transformers. Any fp32 engine that computes the same model is far inside it.
SAME_OUTPUT = 1e-4

Table = dict[str, dict[str, float]]
"""By workload, and then by engine."""


def workloads(model: Path) -> dict[str, Inputs]:
    """Each row is the start of another stretch of text, between the model's special tokens."""
    tokenizer, texts = Tokenizer.from_file(str(model / "tokenizer.json")), paragraphs()
    tokenizer.no_padding()
    stretches = (" ".join(texts[start : start + 16]) for start in range(0, len(texts) - 16, 2))
    ragged = np.clip(np.random.default_rng(0).lognormal(3.7, 0.6, 32), 6, 128).astype(int)
    batches = {}
    shapes = {"1x16": [16], "1x128": [128], "8x128": [128] * 8, "2x512": [512] * 2, "ragged": ragged}
    for name, lengths in shapes.items():
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        ids = np.zeros_like(mask)
        for row, length in zip(ids, lengths, strict=True):
            tokenizer.enable_truncation(int(length))
            row[:length] = tokenizer.encode(next(stretches)).ids
        batches[name] = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
        batches[name] = {key: batches[name][key] for key in peers.input_names(model)}
    return batches


def build(model: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for step in (
        "export_torchscript",
        "convert_ctranslate2",
        "quantize_for_onnxruntime",
        "quantize_for_openvino",
    ):
        if step != "convert_ctranslate2" or peers.is_bert(model):
            run_python("benchmarks.peers", step, model, folder)
    run_python("blockc", "import", model, "--head", "none", "-o", folder / "spec.yaml", "--force")
    builds = {
        "fp32": "--target native",
        "bf16": "--target native --dtype bf16",
        "int8": "--target native --quantize int8",
        "cpu-fp32": "--target cpu",
        "cpu-int8": "--target cpu --quantize int8",
    }
    for name, options in builds.items():
        run_python("blockc", "compile", folder / "spec.yaml", "-o", folder / name, *options.split())


def time_the_tools(model: Path, folder: Path, repeats: int) -> None:
    times = [
        (
            run_python("benchmarks.peers", "export_dynamo", model, folder),
            run_python("blockc", "compile", MINILM_SPEC, "--target", "native", "-o", folder / "timed"),
            run_python("blockc", "validate", folder / peers.DYNAMO, "--spec", MINILM_SPEC),
        )
        for _ in range(repeats)
    ]
    export, ours, check = map(statistics.median, zip(*times, strict=True))
    print(
        f"torch.onnx.export: {export:.1f} s; blockc compile, with check: {ours:.1f} s, {ours / export:.0%}; "
        f"blockc validate of that export: {check:.1f} s, {check / export:.0%}\n"
    )


def time_loading(folder: Path) -> None:
    """Each in a new process, after `import blockc`."""
    program = "import sys, time, blockc; t = time.time(); blockc.load(sys.argv[1]); print(time.time() - t)"

    def seconds(bundle: str, cache: str) -> float:
        command = [sys.executable, "-c", program, folder / bundle]
        return float(subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": cache}))

    times = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            times.append([seconds(bundle, cache) for bundle in ("fp32", "fp32", "cpu-fp32")])
    cold, warm, on_cpu = map(statistics.median, zip(*times, strict=True))
    print(
        f"blockc.load: {cold:.2f} s, and {warm:.2f} s with its code in the cache; on `cpu`, {on_cpu:.2f} s\n"
    )


def engines(model: Path, folder: Path, threads: int) -> dict[str, Start]:
    exported, converted = folder / peers.TORCHSCRIPT, folder / "ctranslate2"
    starts = {
        **{f"{OURS}, {kind}": (peers.start_blockc, folder / kind) for kind in TARGETS},
        **{f"{ON_CPU}, {kind}": (peers.start_blockc, folder / f"cpu-{kind}") for kind in ("fp32", "int8")},
        ORACLE: (peers.start_transformers, model),
        "ONNX Runtime, fp32": (peers.start_onnxruntime, exported),
        "ONNX Runtime optimised, fp32": (peers.start_onnxruntime, folder / peers.OPTIMISED),
        "ONNX Runtime, int8": (peers.start_onnxruntime, folder / peers.DYNAMIC_INT8),
        "OpenVINO, fp32": (partial(peers.start_openvino, precision="f32"), exported),
        "OpenVINO, bf16": (partial(peers.start_openvino, precision="bf16"), exported),
        "OpenVINO, int8": (peers.start_openvino, folder / peers.OPENVINO_INT8),
        "CTranslate2, fp32": (peers.start_ctranslate2, converted),
        "CTranslate2, int8": (partial(peers.start_ctranslate2, compute_type="int8"), converted),
    }
    if not peers.is_bert(model):  # CTranslate2 has no converter for MPNet
        starts = {name: start for name, start in starts.items() if "CTranslate2" not in name}
    crowded = partial(peers.start_blockc, folder / "int8", 8 * threads)
    own = {name: partial(*start, threads) for name, start in starts.items()}
    return own | {f"{OURS} with 8 threads a core, int8": crowded}


def measure(
    starts: dict[str, Start],
    batches: dict[str, Inputs],
    restarts: int,
    seconds: float,
    note: Callable[[], None],
) -> tuple[Table, Table]:
    """Median seconds, and errors. Engines are restarted, since two processes of one differ in speed."""
    samples, errors = {workload: [] for workload in batches}, {}
    for _ in range(restarts):
        note()
        with ExitStack() as stack:
            workers = {name: stack.enter_context(Worker(start)) for name, start in starts.items()}
            oracle = workers.pop(ORACLE)
            for workload, inputs in batches.items():
                truth = oracle.turn(inputs)[0][inputs["attention_mask"] == 1]
                outputs, rounds = race(workers, inputs, seconds)
                samples[workload] += rounds
                real = inputs["attention_mask"] == 1
                errors[workload] = {
                    name: float(np.linalg.norm(x[real] - truth) / np.linalg.norm(truth))
                    for name, x in outputs.items()
                }
                if wrong := [
                    name for name, x in errors[workload].items() if "fp32" in name and not x < SAME_OUTPUT
                ]:
                    raise SystemExit(f"{wrong} differ from transformers on {workload}: {errors[workload]}")
    return {workload: typical_seconds(rounds) for workload, rounds in samples.items()}, errors


def report(model: str, times: Table, errors: Table) -> None:
    print(f"| {model}, ms per batch | {' | '.join(times)} | error |\n| --- |{' ---: |' * (len(times) + 1)}")
    for name in next(iter(times.values())):
        cells = " | ".join(f"{found[name] * 1e3:.4g}" for found in times.values())
        error = max(found[name] for found in errors.values())
        print(f"| {name} | {cells} | {f'{error:.0e}' if 'fp32' in name else f'{error:.1%}'} |")
    print()


def rows(
    model: str, folder: Path, batches: dict[str, Inputs], times: Table, errors: Table
) -> list[results.Row]:
    found = []
    for kind, (on_short, on_full) in TARGETS.items():
        ours = f"{OURS}, {kind}"
        for workload, each in times.items() if ours in next(iter(times.values())) else ():
            lengths = batches[workload]["attention_mask"].sum(axis=1).tolist()
            peer = min((name for name in each if kind in name and OURS not in name), key=each.get)
            error = errors[workload]
            # In bf16 the fastest peer's error is the bound. In int8 it is the far lower one of `cpu`.
            bound = error.get(peer if kind == "bf16" else f"{ON_CPU}, int8", error[peer])
            found.append(
                results.Row(
                    f"{model} {kind}, {workload}",
                    peer.partition(",")[0],
                    each[peer] / each[ours],
                    on_short if workload in ("1x16", "ragged") else on_full,
                    (folder / kind, lengths, each[ours], False),
                    "" if kind == "fp32" else f"error {error[ours]:.2%} against {bound:.2%}",
                    kind == "fp32" or error[ours] <= bound,
                )
            )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--restarts", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=4, help="for each workload after each restart")
    parser.add_argument("--builds", type=int, default=1, help="times to build; 0 reuses the last build")
    parser.add_argument("--avx2", action="store_true", help="only the engines that can be limited to AVX2")
    options, found, limits = parser.parse_args(), [], []
    note = partial(results.note_limits, options.threads, limits)

    for name in options.models:
        source, revision = MODELS[name]
        files = ["*.json", "model.safetensors", "vocab.txt"]
        model = Path(snapshot_download(source, revision=revision, allow_patterns=files))
        folder, batches = results.FOLDER / name, workloads(model)
        if options.builds:
            build(model, folder)
        if name == "MiniLM" and not options.avx2:
            time_the_tools(model, folder, options.builds or 1)
            time_loading(folder)
        starts = engines(model, folder, options.threads)
        if options.avx2:
            limit_to_avx2()
            starts = {key: x for key, x in starts.items() if not re.search("ONNX|`cpu`|bf16|a core", key)}
        times, errors = measure(starts, batches, options.restarts, options.seconds, note)
        report(name, times, errors)
        found += rows(name, folder, batches, times, errors)
    results.save("encoder-avx2" if options.avx2 else "encoder", found, options.threads, limits)
    ragged = batches["ragged"]["attention_mask"]
    print(f"{options.threads} threads. Ragged: {list(ragged.shape)}, {ragged.mean():.0%} real tokens.")
    print(
        ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "openvino", "ctranslate2"))
    )


if __name__ == "__main__":
    main()

"""all-MiniLM-L6-v2 and BERT-base, in fp32 and int8: blockc beside its peers. Run `make bench`."""

import argparse
import statistics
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
from benchmarks.harness import Inputs, Start, Worker, race, run_python, typical_seconds
from benchmarks.text import paragraphs

MINILM_SPEC = Path(__file__).parents[1] / "specs" / "minilm.yaml"
MODELS = {
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"),
    "BERT-base": ("google-bert/bert-base-uncased", "86b5e0934494bd15c9632b12f734a8a67f723594"),
}
OURS, OURS_INT8, THEIRS_INT8, ORACLE = "blockc", "blockc, int8", "CTranslate2, int8", "transformers"
# Relative L2 from transformers. Any fp32 engine that computes the same model is far inside it.
SAME_OUTPUT = 1e-4

Table = dict[str, dict[str, float]]
"""By workload, and then by engine."""


def workloads(model: Path) -> dict[str, Inputs]:
    """Each row is the start of another stretch of text, between the model's special tokens."""
    tokenizer, texts = Tokenizer.from_file(str(model / "tokenizer.json")), paragraphs()
    tokenizer.no_padding()
    stretches = (" ".join(texts[start : start + 4]) for start in range(0, len(texts) - 4, 2))
    ragged = np.clip(np.random.default_rng(0).lognormal(3.7, 0.6, 32), 6, 128).astype(int)
    batches = {}
    for name, lengths in {"1x16": [16], "1x128": [128], "8x128": [128] * 8, "ragged": ragged}.items():
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        ids = np.zeros_like(mask)
        for row, length in zip(ids, lengths, strict=True):
            tokenizer.enable_truncation(int(length))
            row[:length] = tokenizer.encode(next(stretches)).ids
        batches[name] = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
    return batches


def build(model: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    run_python("benchmarks.peers", "export_torchscript", model, folder)
    run_python("benchmarks.peers", "convert_ctranslate2", model, folder)
    run_python("blockc", "import", model, "--head", "none", "-o", folder / "spec.yaml", "--force")
    for name, options in (("fp32", []), ("int8", ["--quantize", "int8"])):
        run_python(
            "blockc", "compile", folder / "spec.yaml", "--target", "cpu", "-o", folder / name, *options
        )


def time_the_tools(model: Path, folder: Path, repeats: int) -> None:
    times = [
        (
            run_python("benchmarks.peers", "export_dynamo", model, folder),
            run_python("blockc", "compile", MINILM_SPEC, "--target", "cpu", "-o", folder / "timed"),
            run_python("blockc", "validate", folder / peers.DYNAMO, "--spec", MINILM_SPEC),
        )
        for _ in range(repeats)
    ]
    export, ours, check = map(statistics.median, zip(*times, strict=True))
    print(
        f"torch.onnx.export: {export:.1f} s; blockc compile, with check: {ours:.1f} s, {ours / export:.0%}; "
        f"blockc validate of that export: {check:.1f} s, {check / export:.0%}\n"
    )


def engines(model: Path, folder: Path, threads: int) -> dict[str, Start]:
    starts = {
        OURS: (peers.start_blockc, folder / "fp32"),
        ORACLE: (peers.start_transformers, model),
        "ONNX Runtime, exported graph": (peers.start_onnxruntime, folder / peers.TORCHSCRIPT),
        "ONNX Runtime, optimised graph": (peers.start_onnxruntime, folder / peers.OPTIMISED),
        "OpenVINO": (peers.start_openvino, folder / peers.TORCHSCRIPT),
        "CTranslate2": (peers.start_ctranslate2, folder / "ctranslate2"),
        OURS_INT8: (peers.start_blockc, folder / "int8"),
        THEIRS_INT8: (partial(peers.start_ctranslate2, compute_type="int8"), folder / "ctranslate2"),
    }
    return {name: partial(*start, threads) for name, start in starts.items()}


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
            for workload, inputs in batches.items():
                outputs, rounds = race(workers, inputs, seconds)
                samples[workload] += rounds
                real = inputs["attention_mask"] == 1
                truth = outputs[ORACLE][real]
                errors[workload] = {
                    name: float(np.linalg.norm(x[real] - truth) / np.linalg.norm(truth))
                    for name, x in outputs.items()
                }
                if wrong := [
                    name for name, x in errors[workload].items() if "int8" not in name and not x < SAME_OUTPUT
                ]:
                    raise SystemExit(f"{wrong} differ from transformers on {workload}: {errors[workload]}")
    return {workload: typical_seconds(rounds) for workload, rounds in samples.items()}, errors


def report(model: str, times: Table, errors: Table) -> None:
    print(f"| {model}, ms per batch | {' | '.join(times)} | error |\n| --- |{' ---: |' * (len(times) + 1)}")
    for name in next(iter(times.values())):
        cells = " | ".join(f"{found[name] * 1e3:.1f}" for found in times.values())
        error = max(found[name] for found in errors.values())
        print(
            f"| {name} | {cells} | {f'{error:.1%}' if 'int8' in name else f'{error:.0e}' if error else ''} |"
        )
    print()


def rows(
    model: str, folder: Path, batches: dict[str, Inputs], times: Table, errors: Table
) -> list[results.Row]:
    found = []
    for workload, each in times.items():
        lengths = batches[workload]["attention_mask"].sum(axis=1).tolist()
        peer = min((name for name in each if name != OURS and "int8" not in name), key=each.get)
        timed = folder / "fp32", lengths, each[OURS], False
        target = 1.15 if workload == "ragged" else 1.0
        found.append(results.Row(f"{model} fp32, {workload}", peer, each[peer] / each[OURS], target, timed))
    for workload, each in times.items():
        lengths = batches[workload]["attention_mask"].sum(axis=1).tolist()
        ours, theirs = errors[workload][OURS_INT8], errors[workload][THEIRS_INT8]
        found.append(
            results.Row(
                f"{model} int8, {workload}",
                "CTranslate2",
                each[THEIRS_INT8] / each[OURS_INT8],
                1.1,
                (folder / "int8", lengths, each[OURS_INT8], False),
                f"error {ours:.1%} against {theirs:.1%}",
                ours <= theirs / 2,
            )
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--restarts", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="for each workload after each restart")
    parser.add_argument("--builds", type=int, default=1, help="times to build; 0 reuses the last build")
    options, found, limits = parser.parse_args(), [], []
    note = partial(results.note_limits, options.threads, limits)

    for name, (source, revision) in MODELS.items():
        files = ["*.json", "model.safetensors", "vocab.txt"]
        model = Path(snapshot_download(source, revision=revision, allow_patterns=files))
        folder, batches = results.FOLDER / name, workloads(model)
        if options.builds:
            build(model, folder)
        if options.builds and name == "MiniLM":
            time_the_tools(model, folder, options.builds)
        times, errors = measure(
            engines(model, folder, options.threads), batches, options.restarts, options.seconds, note
        )
        report(name, times, errors)
        found += rows(name, folder, batches, times, errors)
    results.save("encoder", found, options.threads, limits)
    ragged = batches["ragged"]["attention_mask"]
    print(f"{options.threads} threads. Ragged: {list(ragged.shape)}, {ragged.mean():.0%} real tokens.")
    print(
        ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "openvino", "ctranslate2"))
    )


if __name__ == "__main__":
    main()

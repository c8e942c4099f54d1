"""t5-small in fp32, bf16 and int8: blockc beside its peers. Run `make bench`."""

import argparse
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks import results, translators
from benchmarks.harness import Start, Worker, race, run_python, typical_seconds
from benchmarks.text import paragraphs
from benchmarks.translators import Request

MODEL, REVISION = "google-t5/t5-small", "df1b051c49625cf57a3d0d8d3863ed4d13564fe4"
FOLDER = results.FOLDER / "t5-small"
OPTIMUM = Path(".venv-optimum/bin/optimum-cli")
OURS, ORACLE = "blockc", "transformers, fp32"
KINDS = {"fp32": (), "bf16": ("--dtype", "bf16"), "int8": ("--quantize", "int8")}
WORKLOADS = {
    "translate 1": ("translate English to German: ", 1, 32, 32),
    "summarise 1": ("summarize: ", 1, 384, 48),
    "translate 16": ("translate English to German: ", 16, 48, 32),
}
"""The task, the rows, the tokens of each source, and the new tokens."""


def requests(model: Path) -> dict[str, Request]:
    tokenizer, texts = Tokenizer.from_file(str(model / "tokenizer.json")), paragraphs()
    found = {}
    for name, (task, rows, length, count) in WORKLOADS.items():
        tokenizer.enable_truncation(length)
        found[name] = (
            [tokenizer.encode(task + " ".join(texts[2 * row :][:16])).ids for row in range(rows)],
            count,
        )
    return found


def build(model: Path) -> None:
    run_python("blockc", "import", model, "-o", FOLDER / "spec.yaml", "--force")
    for kind, options in KINDS.items():
        run_python(
            "blockc", "compile", FOLDER / "spec.yaml", "-o", FOLDER / kind, "--target", "native", *options
        )
    run_python("benchmarks.peers", "convert_ctranslate2", model, FOLDER)
    task = "--task", "text2text-generation-with-past", "--no-post-process"
    subprocess.run(
        [OPTIMUM, "export", "onnx", "-m", model, *task, FOLDER / "onnx"], check=True, capture_output=True
    )
    run_python("benchmarks.translators", FOLDER / "onnx")


def engines(model: Path, threads: int) -> dict[str, Start]:
    exported, converted = FOLDER / "onnx", FOLDER / "ctranslate2"
    starts = {
        **{f"{OURS}, {kind}": (translators.start_blockc, FOLDER / kind) for kind in KINDS},
        ORACLE: (translators.start_transformers, str(model)),
        "CTranslate2, fp32": (translators.start_ctranslate2, converted),
        "CTranslate2, int8": (partial(translators.start_ctranslate2, compute_type="int8"), converted),
        "ONNX Runtime, fp32": (translators.start_onnxruntime, exported),
        "ONNX Runtime, int8": (partial(translators.start_onnxruntime, suffix="-int8"), exported),
        "ONNX Runtime optimised, fp32": (
            partial(translators.start_onnxruntime, suffix="-optimised"),
            exported,
        ),
        "ONNX Runtime optimised, int8": (
            partial(translators.start_onnxruntime, suffix="-optimised-int8"),
            exported,
        ),
        "OpenVINO, fp32": (partial(translators.start_openvino, precision="f32"), exported),
        "OpenVINO, bf16": (partial(translators.start_openvino, precision="bf16"), exported),
        "OpenVINO, int8": (partial(translators.start_openvino, precision=None, suffix="-int8.xml"), exported),
    }
    return {name: partial(*start, threads) for name, start in starts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--restarts", type=int, default=2)
    parser.add_argument("--builds", type=int, default=1, help="0 reuses the last build")
    options = parser.parse_args()

    files = ["*.json", "model.safetensors", "spiece.model"]
    model = Path(snapshot_download(MODEL, revision=REVISION, allow_patterns=files, ignore_patterns="onnx/*"))
    if options.builds:
        build(model)
    loads, limits = requests(model), []
    samples, agreeing = {name: [] for name in loads}, {}
    for _ in range(options.restarts):
        results.note_limits(options.threads, limits)
        with ExitStack() as stack:
            workers = {
                name: stack.enter_context(Worker(x)) for name, x in engines(model, options.threads).items()
            }
            for load, request in loads.items():
                tokens, rounds = race(workers, request, seconds=0)
                samples[load] += rounds
                # Once a row has taken another token, its later ones have another context.
                agreeing[load] = {name: np.equal(x, tokens[ORACLE]).cumprod(1) for name, x in tokens.items()}
    times = {load: typical_seconds(rounds) for load, rounds in samples.items()}
    same = {name: np.concatenate([x[name].ravel() for x in agreeing.values()]).mean() for name in workers}
    if same[f"{OURS}, fp32"] < 1:
        raise SystemExit("blockc generates other tokens than transformers")

    print(f"| t5-small, ms per call | {' | '.join(loads)} | transformers' tokens |")
    print(f"| --- |{' ---: |' * (len(loads) + 1)}")
    for name in sorted(workers, key=str.lower):
        print(f"| {name} | {' | '.join(f'{x[name] * 1e3:.0f}' for x in times.values())} | {same[name]:.0%} |")
    rows = []
    for kind in KINDS:
        for load, each in times.items():
            peer = min((name for name in each if kind in name and OURS not in name), key=each.get)
            speedup = each[peer] / each[f"{OURS}, {kind}"]
            rows.append(results.Row(f"t5-small {kind}, {load}", peer.partition(",")[0], speedup, 1.0, None))
    results.save("encoder-decoder", rows, options.threads, limits)


if __name__ == "__main__":
    main()

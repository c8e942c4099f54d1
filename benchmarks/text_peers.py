"""The libraries that embed and rerank text, each as a process that answers requests on its standard input.

They need an older transformers, so this runs in `.venv-optimum`: python -m benchmarks.text_peers PEER MODEL
"""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.results import FOLDER
from benchmarks.text import paragraphs

Run = Callable[[list[Any]], Any]
"""From texts to their embeddings, or from pairs to their logits."""

_BATCH_SIZES = (1, 4, 8, 32)
_INT8 = "openvino/openvino_model_qint8_quantized.xml"


def sentence_transformers(model: Path, reranks: bool, precision: str | None) -> Callable[[int], Run]:
    """On OpenVINO at that precision, or on PyTorch."""
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    options: dict[str, Any] = {}
    if precision:
        hint = {} if precision == "int8" else {"INFERENCE_PRECISION_HINT": precision}
        file = _INT8 if precision == "int8" else "openvino/openvino_model.xml"
        options = {
            "backend": "openvino",
            "model_kwargs": {"file_name": file, "ov_config": hint},
        }
    if reranks:
        scorer = CrossEncoder(str(model), activation_fn=torch.nn.Identity(), **options)
        return lambda size: _by_length(lambda pairs: scorer.predict(pairs, batch_size=size))
    embedder = SentenceTransformer(str(model), **options)
    return lambda size: lambda texts: embedder.encode(texts, batch_size=size)


def fastembed(model: Path, reranks: bool) -> Callable[[int], Run]:
    from fastembed import TextEmbedding
    from fastembed.rerank.cross_encoder import TextCrossEncoder

    folder = Path(tempfile.mkdtemp())
    for file in (*model.glob("*.json"), model / "onnx", model / "onnx/model.onnx"):
        if file.name != "tokenizer.json":
            (folder / file.name).symlink_to(file)
    # The published file pads every text to 128 tokens.
    tokenizer = json.loads((model / "tokenizer.json").read_bytes()) | {"padding": None}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    if reranks:
        scorer = TextCrossEncoder("Xenova/ms-marco-MiniLM-L-6-v2", specific_model_path=str(folder))
        return lambda size: _by_length(lambda pairs: list(scorer.rerank_pairs(map(tuple, pairs), size)))
    embedder = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=str(folder))
    return lambda size: _by_length(lambda texts: list(embedder.embed(texts, size)))


def export(source: Path, model: Path, reranks: bool) -> None:
    """The files that these libraries would download: an optimised ONNX graph, and OpenVINO's in two types."""
    import nncf
    import openvino
    from optimum.exporters.onnx import main_export
    from transformers import AutoTokenizer

    shutil.copytree(source, model, dirs_exist_ok=True)
    task = "text-classification" if reranks else "feature-extraction"
    for folder, level in (("plain", None), ("onnx", "O2")):
        main_export(str(source), model / folder, task, optimize=level, library_name="transformers")
    graph, tokenizer = (
        openvino.convert_model(model / "plain/model.onnx"),
        AutoTokenizer.from_pretrained(source),
    )
    openvino.save_model(graph, model / "openvino/openvino_model.xml", compress_to_fp16=False)
    samples = nncf.Dataset(
        [dict(tokenizer(x, truncation=True, return_tensors="np")) for x in paragraphs()[-64:]]
    )
    quantized = nncf.quantize(graph, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=64)
    openvino.save_model(quantized, model / _INT8)


def _by_length(run: Run) -> Run:
    """As a careful user would call a library that does not sort."""

    def in_order(items: list[Any]) -> Any:
        order = np.argsort([len(str(item)) for item in items])
        return np.array(run([items[at] for at in order]))[order.argsort()]

    return in_order


def _timed(run: Run, items: list[Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    found = run(items)
    return time.perf_counter() - began, found


def main() -> None:
    peer, source = sys.argv[1], Path(sys.argv[2])
    model = (FOLDER / "interfaces" / source.name).absolute()
    replies, sys.stdout = sys.stdout, sys.stderr
    reranks = not (source / "modules.json").exists()
    if not (model / _INT8).exists():
        export(source, model, reranks)
    precision = None if peer == "torch" else peer
    make = (
        fastembed(model, reranks) if peer == "fastembed" else sentence_transformers(model, reranks, precision)
    )
    best: dict[int, Run] = {}
    print(file=replies, flush=True)
    for items in map(json.loads, sys.stdin):
        if len(items) not in best:  # the batch size that suits this work
            runs = [make(size) for size in _BATCH_SIZES if size <= len(items)]
            best[len(items)] = min(runs, key=lambda run: min(_timed(run, items[:48])[0] for _ in range(2)))
        times = [_timed(best[len(items)], items) for _ in range(1 if len(items) > 1 else 15)]
        seconds = float(np.median([each for each, _ in times]))
        print(json.dumps([np.asarray(times[0][1]).tolist(), seconds]), file=replies, flush=True)


if __name__ == "__main__":
    main()

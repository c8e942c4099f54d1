"""How each peer builds and runs an encoder. `python -m benchmarks.peers STEP MODEL FOLDER` builds."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import LIMITED_TO_AVX2, Inputs

Run = Callable[[Inputs], np.ndarray]

NAMES = ["input_ids", "attention_mask", "token_type_ids"]
DYNAMO, TORCHSCRIPT, OPTIMISED = "dynamo.onnx", "torchscript.onnx", "optimised.onnx"
DYNAMIC_INT8, OPENVINO_INT8 = "int8.onnx", "int8.xml"
_ROWS_PER_GROUP = 4


def is_bert(model: str | Path) -> bool:
    return json.loads(Path(model, "config.json").read_bytes())["model_type"] == "bert"


def input_names(model: str | Path) -> list[str]:
    return NAMES if is_bert(model) else NAMES[:2]


def _exportable(model: str) -> tuple[Any, tuple[Any, ...]]:
    import torch
    from transformers import AutoModel

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bert = AutoModel.from_pretrained(model, attn_implementation="eager")

        def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> Any:
            return self.bert(input_ids, attention_mask, token_type_ids=token_type_ids).last_hidden_state

    mask = torch.tensor([[1] * 8, [1] * 5 + [0] * 3])
    return Encoder().eval(), (mask * 100, mask, torch.zeros_like(mask))[: len(input_names(model))]


def export_dynamo(model: str, folder: Path) -> None:
    import torch

    torch.onnx.export(
        *_exportable(model),
        folder / DYNAMO,
        input_names=NAMES,
        output_names=["last_hidden_state"],
        dynamic_shapes={name: {0: "batch", 1: "sequence"} for name in NAMES},
        opset_version=18,
    )


def export_torchscript(model: str, folder: Path) -> None:
    """The older exporter, whose graph ONNX Runtime's optimiser can fuse."""
    import torch
    from onnxruntime.transformers.optimizer import optimize_model

    encoder, example = _exportable(model)
    axes = {name: {0: "batch", 1: "sequence"} for name in [*input_names(model), "last_hidden_state"]}
    path = str(folder / TORCHSCRIPT)
    torch.onnx.export(
        encoder,
        example,
        path,
        input_names=input_names(model),
        output_names=["last_hidden_state"],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    config = encoder.bert.config
    optimised = optimize_model(path, "bert", config.num_attention_heads, config.hidden_size)
    fused = optimised.get_fused_operator_statistics()
    # It has no pattern for MPNet's attention, so there it fuses only the norms and activations.
    if is_bert(model) and fused["Attention"] + fused["MultiHeadAttention"] != config.num_hidden_layers:
        raise SystemExit(f"the optimiser left attention unfused, so it would be a weak peer: {fused}")
    optimised.save_model_to_file(str(folder / OPTIMISED))


def convert_ctranslate2(model: str, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(model).convert(str(folder / "ctranslate2"), force=True)


def quantize_for_onnxruntime(model: str, folder: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(folder / OPTIMISED, folder / DYNAMIC_INT8, extra_options=options)


def quantize_for_openvino(model: str, folder: Path) -> None:
    import nncf
    import openvino
    from tokenizers import Tokenizer

    from benchmarks.text import paragraphs

    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(128)
    encodings = tokenizer.encode_batch(paragraphs()[-64:])
    samples = [
        dict(zip(input_names(model), np.array([[x.ids], [x.attention_mask], [x.type_ids]]), strict=False))
        for x in encodings
    ]
    graph = openvino.Core().read_model(folder / TORCHSCRIPT)
    quantized = nncf.quantize(graph, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(quantized, folder / OPENVINO_INT8, compress_to_fp16=False)


def in_groups(run: Run) -> Run:
    """As a careful user runs a ragged batch: sorted by length, and padded a few rows at a time."""

    def grouped(inputs: Inputs) -> np.ndarray:
        mask = inputs["attention_mask"]
        if mask.all():
            return run(inputs)
        lengths = mask.sum(axis=1)
        result = None
        for rows in np.array_split(lengths.argsort(), -(-len(mask) // _ROWS_PER_GROUP)):
            longest = lengths[rows].max()
            found = run({name: x[rows, :longest] for name, x in inputs.items()})
            result = np.zeros((*mask.shape, found.shape[-1]), np.float32) if result is None else result
            result[rows, :longest] = found
        return result

    return grouped


def load_blockc(bundle: Path, threads: int) -> Any:
    import blockc
    from blockc.backends.native import isa

    if os.environ.get(LIMITED_TO_AVX2):
        isa.this_cpu = lambda: isa.InstructionSet(lanes=8)
    return blockc.load(bundle, threads=threads)


def start_blockc(bundle: Path, threads: int) -> Run:
    engine = load_blockc(bundle, threads)
    return lambda inputs: engine.run(**inputs)["last_hidden_state"]


def start_transformers(model: str, threads: int) -> Run:
    import torch
    from transformers import AutoModel

    torch.set_num_threads(threads)
    bert = AutoModel.from_pretrained(model, add_pooling_layer=False).eval()

    @torch.inference_mode()
    def run(inputs: Inputs) -> np.ndarray:
        return bert(**{name: torch.from_numpy(array) for name, array in inputs.items()})[0].numpy()

    return run


def start_onnxruntime(graph: Path, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    types = {tensor.name: np.int32 if "int32" in tensor.type else np.int64 for tensor in session.get_inputs()}
    return in_groups(
        lambda inputs: session.run(
            None, {name: inputs[name].astype(kind, copy=False) for name, kind in types.items()}
        )[0]
    )


def start_openvino(graph: Path, threads: int, precision: str | None = None) -> Run:
    import openvino

    precision = "f32" if os.environ.get(LIMITED_TO_AVX2) else precision  # its default ignores that limit
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
    } | ({"INFERENCE_PRECISION_HINT": precision} if precision else {})
    request = openvino.Core().compile_model(str(graph), "CPU", settings).create_infer_request()
    return in_groups(lambda inputs: request.infer(dict(inputs), share_outputs=True)[0])


def start_ctranslate2(folder: Path, threads: int, compute_type: str = "float32") -> Run:
    import ctranslate2

    encoder = ctranslate2.Encoder(str(folder), compute_type=compute_type, intra_threads=threads)

    def run(inputs: Inputs) -> np.ndarray:
        lengths = inputs["attention_mask"].sum(axis=1)
        rows = [ids[:length].tolist() for ids, length in zip(inputs["input_ids"], lengths, strict=True)]
        return np.array(encoder.forward_batch(rows).last_hidden_state)

    return run


if __name__ == "__main__":
    step, source, output = sys.argv[1:]
    steps = (
        export_dynamo,
        export_torchscript,
        convert_ctranslate2,
        quantize_for_onnxruntime,
        quantize_for_openvino,
    )
    {build.__name__: build for build in steps}[step](source, Path(output))

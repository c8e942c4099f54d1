"""How each engine runs an encoder-decoder: from sources of one length to a number of greedy tokens."""

import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import load_blockc

Request = tuple[list[list[int]], int]
Translate = Callable[[Request], list[list[int]]]
Graph = Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]]
"""It takes those of the given tensors that it has inputs for."""

GRAPHS = ("encoder_model", "decoder_model", "decoder_with_past_model")
"""What Optimum exports: the encoder, the first step, and the later steps."""
_START = 0


def start_blockc(bundle: Path, threads: int) -> Translate:
    engine = load_blockc(bundle, threads)
    return lambda request: engine.generate(*request, ignore_eos=True)


def start_transformers(model: str, threads: int) -> Translate:
    import torch
    from transformers import AutoModelForSeq2SeqLM

    torch.set_num_threads(threads)
    t5 = AutoModelForSeq2SeqLM.from_pretrained(model).eval()
    t5.generation_config.eos_token_id = None
    return lambda request: t5.generate(torch.tensor(request[0]), max_new_tokens=request[1])[:, 1:].tolist()


def start_ctranslate2(folder: Path, threads: int, compute_type: str = "float32") -> Translate:
    import ctranslate2

    translator = ctranslate2.Translator(str(folder), compute_type=compute_type, intra_threads=threads)
    vocabulary = json.loads((folder / "shared_vocabulary.json").read_bytes())
    ids = {word: index for index, word in enumerate(vocabulary)}

    def translate(request: Request) -> list[list[int]]:
        words = [[vocabulary[token] for token in source] for source in request[0]]
        found = translator.translate_batch(words, beam_size=1, max_decoding_length=request[1], end_token=[])
        return [[ids[word] for word in each.hypotheses[0]] for each in found]

    return translate


def start_onnxruntime(folder: Path, threads: int, suffix: str = "") -> Translate:
    import onnxruntime

    def load(name: str) -> Graph:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Each session has a pool of its own, and an idle one must not spin against the others.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(
            folder / f"{name}{suffix}.onnx", options, ["CPUExecutionProvider"]
        )
        inputs, outputs = ([x.name for x in each] for each in (session.get_inputs(), session.get_outputs()))
        return lambda given: dict(zip(outputs, session.run(None, {x: given[x] for x in inputs}), strict=True))

    return _greedy(*map(load, GRAPHS))


def start_openvino(folder: Path, threads: int, precision: str | None, suffix: str = ".onnx") -> Translate:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}

    def load(name: str) -> Graph:
        model = openvino.Core().compile_model(str(folder / f"{name}{suffix}"), "CPU", settings)
        request, inputs = model.create_infer_request(), [x.any_name for x in model.inputs]

        def run(given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            found = request.infer({x: given[x] for x in inputs}, share_inputs=True, share_outputs=True)
            return {name: x for port, x in found.items() for name in port.names}

        return run

    return _greedy(*map(load, GRAPHS))


def _greedy(encoder: Graph, first_step: Graph, later_step: Graph) -> Translate:
    def translate(request: Request) -> list[list[int]]:
        sources, count = np.array(request[0]), request[1]
        mask = np.ones_like(sources)
        states = encoder({"input_ids": sources, "attention_mask": mask})["last_hidden_state"]
        given: dict[str, Any] = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
        tokens = [np.full((len(sources), 1), _START)]
        for step in range(count):
            found = (later_step if step else first_step)(given | {"input_ids": tokens[-1]})
            given |= {name.replace("present", "past_key_values"): x for name, x in found.items()}
            tokens.append(found["logits"].argmax(-1))
        return np.hstack(tokens[1:]).tolist()

    return translate


def _optimise(folder: Path, name: str) -> None:
    import onnx
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.onnx_model_t5 import T5OnnxModel

    config = json.loads((folder / "config.json").read_bytes())
    model = T5OnnxModel(onnx.load(folder / f"{name}.onnx"), config["num_heads"], config["d_model"])
    model.rpb_fusion.apply = lambda: None  # its operator for the position bias has no CPU kernel
    model.optimize(FusionOptions("t5"))
    model.topological_sort()
    model.save_model_to_file(str(folder / f"{name}-optimised.onnx"))


def quantize(folder: Path) -> None:
    """ONNX Runtime's dynamic int8, and OpenVINO's int8 weights. Neither needs calibration."""
    import nncf
    import onnx
    import openvino
    from onnxruntime.quantization import quantize_dynamic

    for name in GRAPHS:
        _optimise(folder, name)
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        optimised = folder / f"{name}-optimised.onnx"
        quantize_dynamic(optimised, folder / f"{name}-optimised-int8.onnx", extra_options=options)
        quantize_dynamic(folder / f"{name}.onnx", folder / f"{name}-int8.onnx")
        compressed = nncf.compress_weights(openvino.Core().read_model(folder / f"{name}.onnx"))
        openvino.save_model(compressed, folder / f"{name}-int8.xml", compress_to_fp16=False)


if __name__ == "__main__":
    quantize(Path(sys.argv[1]))

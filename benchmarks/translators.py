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
STATEFUL_GRAPHS = ("openvino_encoder_model", "openvino_decoder_model")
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


def start_openvino(folder: Path, threads: int, precision: str | None, suffix: str = "") -> Translate:
    """On optimum-intel's export, whose decoder keeps its cache as state."""
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}

    def load(name: str) -> tuple[Graph, Any]:
        model = openvino.Core().compile_model(str(folder / f"{name}{suffix}.xml"), "CPU", settings)
        request, inputs = model.create_infer_request(), [x.any_name for x in model.inputs]

        def run(given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            found = request.infer({x: given[x] for x in inputs}, share_inputs=True, share_outputs=True)
            return {name: x for port, x in found.items() for name in port.names}

        return run, request

    (encoder, _), (step, decoder) = map(load, STATEFUL_GRAPHS)

    def first_step(given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        decoder.reset_state()
        rows = {"beam_idx": np.arange(len(given["input_ids"]), dtype=np.int32)}
        return step({**given, **rows}) | rows

    return _greedy(encoder, first_step, step)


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


def prepare_for_onnxruntime(folder: Path) -> None:
    """Its optimiser's graphs, and dynamic int8 of those and of the plain ones."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    config = json.loads((folder / "config.json").read_bytes())
    for name in GRAPHS:
        optimised = optimize_model(str(folder / f"{name}.onnx"), "t5", config["num_heads"], config["d_model"])
        optimised.save_model_to_file(str(folder / f"{name}-optimised.onnx"))
        for stem in (name, f"{name}-optimised"):
            options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantize_dynamic(folder / f"{stem}.onnx", folder / f"{stem}-int8.onnx", extra_options=options)


def prepare_for_openvino(folder: Path) -> None:
    """int8 weights, which need no calibration."""
    import nncf
    import openvino

    for name in STATEFUL_GRAPHS:
        compressed = nncf.compress_weights(openvino.Core().read_model(folder / f"{name}.xml"))
        openvino.save_model(compressed, folder / f"{name}-int8.xml", compress_to_fp16=False)


if __name__ == "__main__":
    prepare_for_onnxruntime(Path(sys.argv[1]))
    prepare_for_openvino(Path(sys.argv[2]))

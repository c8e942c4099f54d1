"""A checkpoint of 1.5 billion parameters, with each process's private memory watched from outside."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import blockc

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")]

WIDTH, HIDDEN, KEYS, LAYERS, VOCAB = 2048, 5632, 256, 32, 32000
COMPILE = """
import blockc, pathlib
note = lambda stage, *_: pathlib.Path("stage").write_text(stage)
blockc.compile("model.yaml", "bundle", target="cpu", progress=note)
"""
PLAIN = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession("bundle/model.onnx", providers=["CPUExecutionProvider"])
ids = numpy.ones((1, 16), numpy.int64)
session.run(None, {"input_ids": ids, "attention_mask": ids})
"""


def write_checkpoint(folder):
    def matrix(rows, columns, gain=1.0):
        return (torch.randn(rows, columns) * gain * columns**-0.5).bfloat16()

    def shards():
        ones = torch.ones(WIDTH, dtype=torch.bfloat16)
        yield {
            "model.embed_tokens": matrix(VOCAB, WIDTH, WIDTH**0.5),
            "model.norm": ones,
            "lm_head": matrix(VOCAB, WIDTH),
        }
        for index in range(LAYERS):
            layer = {
                "input_layernorm": ones.clone(),
                "post_attention_layernorm": ones.clone(),
                "self_attn.q_proj": matrix(WIDTH, WIDTH),
                "self_attn.k_proj": matrix(KEYS, WIDTH),
                "self_attn.v_proj": matrix(KEYS, WIDTH),
                "self_attn.o_proj": matrix(WIDTH, WIDTH, 0.125),
                "mlp.gate_proj": matrix(HIDDEN, WIDTH),
                "mlp.up_proj": matrix(HIDDEN, WIDTH),
                "mlp.down_proj": matrix(WIDTH, HIDDEN, 0.125),
            }
            yield {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}

    folder.mkdir()
    files = {}
    for number, shard in enumerate(shards()):
        save_file(
            {f"{name}.weight": tensor for name, tensor in shard.items()}, folder / f"{number}.safetensors"
        )
        files |= {f"{name}.weight": f"{number}.safetensors" for name in shard}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": VOCAB}
    config |= {
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_key_value_heads": 4,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def peaks(code):
    """The most anonymous memory in each stage, and under `resident` the most of any kind, in bytes."""
    process, found = subprocess.Popen([sys.executable, "-c", code]), {}
    while process.poll() is None:
        status = dict(
            line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
        )
        stage = Path("stage").read_text() if Path("stage").exists() else ""
        for name, field in ((stage, "RssAnon"), ("private", "RssAnon"), ("resident", "VmHWM")):
            found[name] = max(found.get(name, 0), 1024 * int(status.get(field, "0").split()[0]))
        time.sleep(0.005)
    assert process.returncode == 0
    return found


def test_memory_follows_the_largest_layer_and_the_engine(tmp_path):
    try:
        write_checkpoint(Path("model"))
        blockc.import_model("model")
        compiling, plain = peaks(COMPILE), peaks(PLAIN)
        engine = blockc.load("bundle")
        print({name: f"{size / 1e9:.2f} GB" for name, size in compiling.items()}, plain)
        assert engine.bundle.manifest.parameters > 1.5e9
        assert len(engine.generate([[1, 2, 3]], 4, ignore_eos=True)[0]) == 4
        assert compiling["Writing the graph"] < 500e6 + engine.bundle.manifest.parameters
        assert compiling["private"] < plain["private"] + 2e9
        assert compiling["resident"] < plain["resident"] + 2e9
    finally:
        shutil.rmtree(tmp_path)  # pytest would keep these 9 GB

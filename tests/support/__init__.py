import copy
import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers

import blockc
from blockc.backends import BACKENDS
from blockc.verify.runners import OnCpu

ROOT = Path(__file__).parents[2]
GPU_TARGETS = [name for name, backend in BACKENDS.items() if "cuda" in backend.devices]
needs_rtx = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="tensorrt-rtx is not installed")
TINY = {
    "width": 32,
    "layers": 2,
    "block": {"attention": {"heads": 4}},
    "limits": {"batch": 8, "sequence": 48},
}
TOKENS = {
    "embeddings": {"vocab": 50, "token_types": 2, "norm": True},
    "positions": {"kind": "learned", "size": 48},
    "head": {"kind": "pooling", "normalize": True},
}
DECODER = {
    "embeddings": {"vocab": 50},
    "positions": {"kind": "rotary"},
    "block": {"attention": {"causal": True, "kv_heads": 2, "head_size": 16}},
    "head": {"kind": "language_model"},
}
TEXTS = [
    "The capital of France is",
    "Write a long story about a lighthouse keeper who finds a bottle, and do not stop early.",
    "def fibonacci(n):\n",
    "Über den Wolken 🌍 muss die Freiheit wohl grenzenlos sein. 你好, 12345!",
]
# Right padding, left padding, gaps, no padding, one token, none.
MASK = np.array(
    [
        [int(c) for c in row]
        for row in ["111110000", "000111111", "101001101", "111111111", "000010000", "000000000"]
    ]
)


def merged(base, changes):
    return base | {
        key: merged(base[key], value) if isinstance(value, dict) and key in base else value
        for key, value in changes.items()
    }


def assert_close(found, expected):
    """Within what two fp32 computations of one model differ by."""
    np.testing.assert_allclose(
        found, expected, rtol=0, atol=2e-5 * max(1e-30, np.abs(np.asarray(expected)).max())
    )


def assert_within_budget(engine, found, expected):
    """Half precision has no fixed tolerance: the model's own rounding noise sets it."""
    budget = engine.bundle.manifest.check.outputs["logits"].worst_token.budget
    assert np.linalg.norm(found - expected) <= budget * np.linalg.norm(expected)


def assert_cache_matches(engine, model, steps):
    """Three rows of random ids go in as ragged pieces, and then a token at a time."""
    cache, rows = engine.new_cache(3), [[], [], []]
    for counts in [(7, 1, 3), (3, 0, 3), *[(1, 1, 1)] * steps]:
        new = [torch.randint(50, (count,)).tolist() for count in counts]
        for row, ids, found in zip(rows, new, cache.extend(new), strict=True):
            if ids:
                row += ids
                assert_within_budget(engine, found, model(torch.tensor([row])).logits[0, -1].detach().numpy())


def states(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def randomised(module):
    """PyTorch starts biases at zero and gains at one, and copies one layer: all of which hide faults."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, parameter.shape[1] ** -0.5)
            else:
                parameter.normal_(0 if name.endswith("bias") else 1, 0.1)
    return module.eval()


def torch_encoder(width=32, heads=4, hidden=128, layers=2, norm=None, **settings):
    settings = {"norm_first": True, "activation": "gelu", "batch_first": True} | settings
    layer = torch.nn.TransformerEncoderLayer(width, heads, hidden, **settings)
    return randomised(torch.nn.TransformerEncoder(layer, layers, norm, enable_nested_tensor=False))


def published(model_type, kind="AutoModelForCausalLM", folder="model", **settings):
    """A tiny random transformers model, saved."""
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 64, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": None}
    if model_type.startswith(("vit", "dinov2", "clip_vision")):
        sizes = {key: sizes[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads")}
    elif model_type.endswith("t5"):
        sizes = {key: sizes[key] for key in ("vocab_size", "eos_token_id")}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(sizes | settings))
    make = getattr(getattr(transformers, kind), "from_config" if kind.startswith("Auto") else "_from_config")
    # The default kernel leaves out soft caps.
    model = randomised(make(config, attn_implementation="eager"))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.copy_(torch.randn(model.config.vocab_size).bfloat16())
    for parameter in model.parameters():  # so that an engine of any dtype holds the same weights
        parameter.data = parameter.data.bfloat16().float()
    model.save_pretrained(folder)
    return model


def edit_json(path, drop=(), **changes):
    content = json.loads(Path(path).read_text())
    Path(path).write_text(json.dumps({key: content[key] for key in content if key not in drop} | changes))


def imported(source="model", **options):
    return blockc.load(blockc.compile(blockc.import_model(source, "imported.yaml", force=True), **options))


def on_this_cpu(bundle):
    """The engine; or for a GPU target, its graph on the executor."""
    if bundle.manifest.target not in GPU_TARGETS:
        return blockc.load(bundle)
    return OnCpu(bundle).engine()


def saved(content, name="model.pt"):
    torch.save(content.state_dict() if isinstance(content, torch.nn.Module) else content, name)
    return name


@torch.no_grad()
def assert_padding_rule(engine, oracle, inputs, mask=MASK):
    """Each row equals the oracle on that row alone, with junk in the padding and zeros out."""
    real = mask == 1
    junk = np.where(real[..., None], inputs, np.nan) if inputs.ndim == 3 else np.where(real, inputs, -7)
    found = engine.run(**{next(iter(engine.signature.inputs)): junk}, attention_mask=mask)[
        "last_hidden_state"
    ]
    assert not found[~real].any()
    for row in np.flatnonzero(real.any(axis=1)):
        assert_close(found[row, real[row]], oracle(torch.from_numpy(inputs[row, real[row]])[None])[0])


def bare_session(bundle):
    return onnxruntime.InferenceSession(bundle.path / "model.onnx", providers=["CPUExecutionProvider"])


def graph_of(bundle):
    return onnx.load(bundle.path / "model.onnx", load_external_data=False)


def cli(*arguments, gpu=False):
    hidden = {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
    paths = [str(ROOT), os.environ.get("PYTHONPATH")]  # blockc need not be installed
    return subprocess.run(
        [sys.executable, "-m", "blockc", *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | hidden | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
    )


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def changing(kind, /, **changes):
    """For the fixture `plant`."""
    return lambda node, _: replace(node.op, **changes) if isinstance(node.op, kind) else node.op


@torch.no_grad()
def only_norms(kind, eps):
    """A post-norm layer with silent branches; zero, tiny and outlying rows; and their answers."""
    model = torch_encoder(layers=1, bias=False, norm_first=False)
    layer = model.layers[0]
    norm = torch.nn.RMSNorm if kind == "rms" else partial(torch.nn.LayerNorm, bias=False)
    layer.norm1, layer.norm2 = norm(32, eps), norm(32, eps)
    layer.self_attn.out_proj.weight.zero_()
    layer.linear2.weight.zero_()
    block = {"norm": {"kind": kind, "eps": eps, "placement": "post"}}
    block = merged(block, {name: {"bias": False} for name in ("norm", "attention", "ffn")})
    changes = {"layers": 1, "block": block, "weights": {"source": saved(model)}}
    x = states(4, 1, 32)
    x[0], x[1], x[2, 0, 5], x[3, 0, 5] = 0, x[1] * 1e-3, 900, 8000
    return changes, x, layer.double().norm2(layer.norm1(torch.from_numpy(x).double())).numpy()

import argparse
import datetime
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import blockc
from blockc import InputError
from blockc.frontend.hub.repository import find_repository
from blockc.frontend.weights import load_weights
from blockc.frontend.weights.checkpoint import read_checkpoint
from blockc.frontend.weights.sources import Source
from blockc.spec import read_spec
from tests.support import TOKENS, cli, contents, graph_of, randomised, saved, torch_encoder


@pytest.fixture
def state():
    return torch_encoder().state_dict()


@pytest.fixture
def load(write_spec):
    def load(source, changes=None, **weights):
        file = read_spec(write_spec(weights={"source": str(source), **weights}, **changes or {}))
        return {name: weight.load() for name, weight in load_weights(file).parameters.items()}

    return load


def assert_loaded(found, state):
    assert torch.equal(
        found["layers.1.attention.key.weight"], state["layers.1.self_attn.in_proj_weight"][32:64].float()
    )
    assert torch.equal(found["layers.0.ffn.down.bias"], state["layers.0.linear2.bias"].float())


def shard(state, save=save_file, name="model.safetensors"):
    Path("shards").mkdir()
    homes = {key: f"part{at % 2}-{name}" for at, key in enumerate(state)}
    for home in set(homes.values()):
        save({key: state[key] for key in state if homes[key] == home}, f"shards/{home}")
    Path(f"shards/{name}.index.json").write_text(json.dumps({"weight_map": homes}))
    return "shards"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_safetensors(load, state, dtype):
    state = {name: tensor.to(dtype) for name, tensor in state.items()}
    save_file(state, "a.safetensors")
    assert_loaded(load("a.safetensors", layout="torch-encoder"), state)


@pytest.mark.parametrize(
    ("save", "name"), [(save_file, "model.safetensors"), (torch.save, "pytorch_model.bin")]
)
def test_shards(load, state, save, name):
    assert_loaded(load(shard(state, save, name)), state)
    Path(f"shards/part1-{name}").unlink()
    with pytest.raises(InputError, match=f"missing: part1-{name}"):
        load("shards")


def test_a_shard_index_stays_in_its_folder(load):
    Path("model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(InputError, match="outside its folder"):
        load(".")


def test_the_legacy_torch_format(load, state):
    torch.save(state, "old.pth", _use_new_zipfile_serialization=False)
    assert_loaded(load("old.pth"), state)


def test_a_training_checkpoint_with_wrappers(load):
    model = torch_encoder()
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.randn(1, 3, 32)).sum().backward()
    optimiser.step()
    wrapped = {
        "_orig_mod.module." + name.replace(".self_attn", "._orig_mod.self_attn.module"): tensor
        for name, tensor in model.state_dict().items()
    }
    extras = {
        "epoch": 3,
        "loss": torch.tensor(0.5),
        "rng": torch.get_rng_state(),
        "optimizer": optimiser.state_dict(),
    }
    extras |= {"args": argparse.Namespace(out=Path("x")), "numpy": np.random.default_rng().random(3)}
    extras |= {"best": np.float64(0.3), "version": torch.__version__}
    assert_loaded(load(saved({"run": {"net": wrapped}, **extras})), model.state_dict())


def test_several_state_dicts(load, state):
    source = saved({"model": torch_encoder().state_dict(), "ema": {"weights": state}})
    with pytest.raises(InputError, match=r"`model` \(24 tensors\), `ema.weights` \(24 tensors\)"):
        load(source)
    with pytest.raises(InputError, match="no state dict at `ema`"):
        load(source, key="ema")
    assert_loaded(load(source, key="ema.weights"), state)


def test_names_that_collide_once_unwrapped(load, state):
    with pytest.raises(InputError, match="are both"):
        load(saved(state | {"module.layers.0.norm1.bias": torch.ones(32)}))


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_checkpoint_never_runs_code(load, state):
    with pytest.raises(InputError, match="without running code"):
        load(saved({"model": state, "extra": Payload()}))
    assert not Path("ran").exists()


@pytest.mark.parametrize("whole_module", [True, False])
def test_the_line_that_re_saves_works(load, whole_module):
    model = torch_encoder()
    torch.save(
        model if whole_module else {"started": datetime.date(2020, 1, 1), "model": model.state_dict()},
        "it's here.pt",
    )
    with pytest.raises(InputError) as caught:
        load("it's here.pt")
    subprocess.run([sys.executable, *shlex.split(str(caught.value).splitlines()[-1])[1:]], check=True)
    assert_loaded(load("it's here.safe.pt"), model.state_dict())


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
@pytest.mark.parametrize("kept", [0, 5, 300, 50_000, -1])
def test_a_truncated_checkpoint(load, state, name, kept):
    (save_file if name.endswith("safetensors") else torch.save)(state, name)
    Path(name).write_bytes(Path(name).read_bytes()[:kept])
    with pytest.raises(InputError, match=rf"(?s){name} is truncated.*spec0.yaml:\d+"):
        load(name)


def test_sources_that_are_not_checkpoints(load):
    Path("pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("empty").mkdir()
    for source, words in {
        "pointer.safetensors": "git lfs pull",
        "empty": "no checkpoint",
        "a/b.pt": "no checkpoint at",
    }.items():
        with pytest.raises(InputError, match=words):
            load(source)


def test_missing_surplus_and_misshapen_tensors_come_together(load, state):
    del state["layers.0.linear1.bias"]
    state |= {"head.weight": torch.ones(2, 32), "layers.1.linear2.weight": torch.ones(32, 7)}
    state["layers.1.norm1.bias"] = torch.ones(32, dtype=torch.int8)
    with pytest.raises(InputError) as caught:
        load(saved(state), layout="torch-encoder")
    missing, surplus, misshapen = map(str, caught.value.problems)
    assert "layers.0.linear1.bias" in missing
    assert "head.weight" in surplus
    assert "layers.1.linear2.weight is [32, 7], the spec needs [32, 128]" in misshapen
    assert "layers.1.norm1.bias is int8" in misshapen
    assert all(problem.place.line and problem.remedy for problem in caught.value.problems)


@pytest.mark.parametrize(
    ("changes", "name"),
    [({"layers": 1}, "layers.1.linear1.weight"), ({"block": {"ffn": {"bias": False}}}, "linear1.bias")],
)
def test_what_the_spec_leaves_out_is_not_dropped_silently(load, state, changes, name):
    with pytest.raises(InputError, match=f"(?s)does not use.*{name}"):
        load(saved(state), changes)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_weights(write_spec, state, value):
    state["layers.0.linear1.weight"][3, 3] = value
    with pytest.raises(InputError, match=r"layers.0.linear1.weight.* holds NaN or infinity"):
        blockc.compile(write_spec(), weights=saved(state))


def test_a_layout_can_extend_prefix_transpose_and_ignore(load, state):
    nested = {f"encoder.{name}": tensor for name, tensor in state.items()} | {
        "classifier.weight": torch.ones(2, 32)
    }
    for layer in range(2):
        nested[f"out{layer}"] = nested.pop(f"encoder.layers.{layer}.linear2.weight").t()
    entry = {"layers.{i}.ffn.down.weight": {"name": ["absent{i}", "out{i}"], "transpose": True}}
    layout = {"base": "torch-encoder", "prefix": "encoder", "ignore": "classifier.*", "map": entry}
    Path("mine.yaml").write_text(json.dumps(layout))
    for given in (layout, "mine.yaml"):
        found = load(saved(nested), layout=given)
        assert_loaded(found, state)
        assert torch.equal(found["layers.1.ffn.down.weight"], state["layers.1.linear2.weight"])


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ("torch-encodr", "did you mean `torch-encoder`"),
        ({"map": {"layers.{i}.ffn.upp": "x"}}, r"did you mean `layers.\{i\}.ffn.up`"),
        ("loop.yaml", "its own base"),
    ],
)
def test_bad_layouts(load, state, layout, words):
    Path("loop.yaml").write_text("base: loop.yaml")
    with pytest.raises(InputError, match=words):
        load(saved(state), layout=layout)


def test_the_references_own_state_dict_needs_no_layout(write_spec):
    spec = write_spec(**TOKENS, final_norm=True, block={"ffn": {"activation": "swiglu"}})
    model = randomised(blockc.trainable(spec))
    assert set(blockc.compile(spec, weights=saved(model), against=model).manifest.against.outputs) == {
        "last_hidden_state",
        "sentence_embedding",
    }


def test_tied_weights_are_stored_once(write_spec):
    model = torch_encoder(layers=1)
    distinct = sum(parameter.numel() for parameter in model.parameters())
    model.layers.extend([model.layers[0]] * 3)
    bundle = blockc.compile(write_spec(layers=4), weights=saved(model), against=model)
    stored = sum(torch.Size(tensor.dims).numel() for tensor in graph_of(bundle).graph.initializer)
    assert distinct <= stored <= 1.05 * distinct


def test_paths_are_relative_to_the_spec_and_the_option_to_the_current_folder(write_spec, state):
    Path("project").mkdir()
    spec = write_spec(weights={"source": "model.pt"}).rename("project/spec.yaml")
    saved(state, "project/model.pt")
    saved(state, "model.pt")
    assert blockc.compile(spec).manifest.weights.source == str(Path("project/model.pt").absolute())
    assert blockc.compile(spec, weights="model.pt").manifest.weights.source == str(
        Path("model.pt").absolute()
    )


def test_the_bundle_follows_the_weights_and_not_their_path(write_spec, state):
    spec = write_spec()
    first = blockc.compile(spec, "a", weights=saved(state)).manifest
    moved = blockc.compile(spec, "a", weights=Path("model.pt").rename("moved.pt")).manifest
    state["layers.0.linear1.weight"][0, 0] += 1
    changed = blockc.compile(spec, "b", weights=saved(state)).manifest
    assert first.files == moved.files
    assert contents("a")["model.onnx.data"] != contents("b")["model.onnx.data"]
    assert (
        list(first.weights.sha256.values())
        == list(moved.weights.sha256.values())
        != list(changed.weights.sha256.values())
    )


def test_an_unreachable_hub_is_exit_3(write_spec, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = cli("compile", write_spec(), "--weights", "nobody/nothing")
    assert result.returncode == 3
    assert "is not a local path" in result.stderr


@pytest.mark.parametrize("stage", ["Writing the graph", "Running the reference", "Checking the engine"])
def test_a_checkpoint_that_is_saved_over_during_the_compile(write_spec, state, stage):
    def train(current, done, _):
        if (current, done) == (stage, 1):
            saved(torch_encoder())

    with pytest.raises(InputError, match="changed during the compile"):
        blockc.compile(write_spec(), weights=saved(state), progress=train)


@pytest.mark.parametrize("layout", [None, "bert"])
def test_roberta_is_not_taken_for_bert(load, layout):
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.RobertaConfig(**sizes, intermediate_size=128, max_position_embeddings=48)
    transformers.RobertaModel(config).save_pretrained("roberta")
    with pytest.raises(InputError, match="this is a `roberta` model"):
        load("roberta", TOKENS, layout=layout)
    assert load("roberta", TOKENS, layout={"base": "bert", "model_type": "roberta"})


def test_a_bare_position_parameter_with_a_broadcast_axis(load, state):
    table = torch.randn(1, 48, 32)
    source = saved(state | {"pos": table, "head.weight": torch.ones(1)})
    layout = {"base": "torch-encoder", "map": {"embeddings.position": "pos"}, "ignore": "head"}
    assert torch.equal(
        load(source, {"positions": TOKENS["positions"]}, layout=layout)["embeddings.position.weight"],
        table[0],
    )
    with pytest.raises(InputError, match="only with `positions`"):
        load(source, layout=layout)


def test_a_shipped_layout_under_a_prefix_is_suggested(load, state):
    with pytest.raises(InputError, match=r"layout: {base: torch-encoder, prefix: model.encoder.}"):
        load(saved({f"model.encoder.{name}": tensor for name, tensor in state.items()}))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.uint8, torch.bfloat16])
def test_both_file_formats_name_a_dtype_alike(dtype):
    """A buffer of positions or a mask is told from a learned tensor by that name."""
    tensors = {"buffer": torch.ones(3, dtype=dtype)}
    save_file(tensors, "model.safetensors")
    files = "model.safetensors", saved(tensors)
    found = [read_checkpoint(Source(find_repository(name, None, Path())), None)["buffer"] for name in files]
    assert [each.dtype for each in found] == [str(dtype).removeprefix("torch.")] * 2

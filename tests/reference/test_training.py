"""The spec as a module to train."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import blockc
from blockc import InputError
from blockc.verify.probes import make_probes
from tests.support import (
    ROOT,
    assert_close,
    contents,
    published,
    saved,
    torch_encoder,
)
from tests.support.random_specs import random_spec

RATES = ("dropout", "ffn_dropout", "attention_dropout", "stochastic_depth")


@pytest.mark.parametrize("seed", range(1, 20))
def test_the_module_gives_what_its_engine_does_and_has_finite_gradients(write_spec, seed):
    spec = write_spec(
        yaml.safe_dump({key: value for key, value in random_spec(seed).items() if key != "lora"})
    )
    model = blockc.trainable(spec).eval()
    engine = blockc.load(blockc.compile(spec, weights=saved(model)))
    for probe in make_probes(model.spec, engine.signature)[:3]:
        expected = engine.run(**probe.inputs)
        found = model(**{name: torch.tensor(x) for name, x in probe.inputs.items()})
        for name in expected.keys() - {"expert_ids"}:
            assert_close(found[name].detach(), expected[name])
        sum(x.square().sum() for x in found.values()).backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())


@pytest.mark.parametrize("rate", RATES)
def test_each_rate_acts_in_training_only(write_spec, rate):
    plain, spec, x = write_spec(), write_spec(training={rate: 0.3}), torch.randn(8, 5, 32)
    model, other = blockc.trainable(spec), blockc.trainable(plain, weights=saved(blockc.trainable(spec)))
    other.load_state_dict(model.state_dict())
    assert not model(x)["last_hidden_state"].equal(other(x)["last_hidden_state"])
    assert model.eval()(x)["last_hidden_state"].equal(other(x)["last_hidden_state"])
    first, second = (contents(blockc.compile(each, set={"name": "same"}).path) for each in (plain, spec))
    assert all(first[name] == second[name] for name in ("model.onnx", "model.onnx.data"))


@torch.no_grad()
def test_dropout_is_where_pytorch_has_it(write_spec):
    theirs, x = torch_encoder(dropout=0.2).train(), torch.randn(1, 5, 32)
    ours = blockc.trainable(write_spec(training=dict.fromkeys(RATES[:3], 0.2)), weights=saved(theirs))
    torch.manual_seed(1)
    expected = theirs(x)
    torch.manual_seed(1)
    assert_close(ours(x)["last_hidden_state"], expected)


@torch.no_grad()
def test_stochastic_depth_skips_whole_rows_more_often_with_depth(write_spec):
    model, x = (
        blockc.trainable(write_spec(layers=4, training={"stochastic_depth": 0.4})),
        torch.randn(4000, 2, 32),
    )
    skipped = []
    for block in model.layers:
        block.ffn.register_forward_hook(
            lambda _, inputs, y: skipped.append((y == inputs[0]).flatten(1).all(1).float().mean())
        )
    model(x)
    np.testing.assert_allclose(skipped, [0.1, 0.2, 0.3, 0.4], atol=0.03)


@pytest.mark.parametrize(("init", "deviation"), [("xavier", (2 / 640) ** 0.5), ("kaiming", (2 / 128) ** 0.5)])
def test_the_stated_initialisation(write_spec, init, deviation):
    def gains(**changes):
        state = blockc.trainable(write_spec(width=128, **changes)).state_dict()
        assert not any(x.any() for name, x in state.items() if name.endswith("bias"))
        names = ("attention.query", "attention.value", "attention.output", "ffn.up", "ffn.down")
        return np.array([state[f"layers.1.{name}.weight"].std() for name in names])

    plain = gains(training={"init": init})
    np.testing.assert_allclose(plain[3], deviation, rtol=0.02)
    np.testing.assert_allclose(
        gains(training={"init": init, "output_gain": 0.01}) / plain, [1, 1, 0.01, 1, 0.01], rtol=0.03
    )
    deep = gains(training={"init": init}, block={"norm": {"placement": "deepnorm"}})
    np.testing.assert_allclose(deep / plain, [1, 0.5, 0.5, 0.5, 0.5], rtol=0.03)  # (8 * 2) ** -0.25


def test_it_starts_from_a_checkpoint_and_keeps_its_ties():
    theirs, ids = published("gpt2"), torch.randint(50, (2, 9))
    spec = blockc.import_model("model", "spec.yaml")
    model = blockc.trainable(spec)
    assert_close(model(ids)["logits"].detach(), theirs(ids).logits.detach())
    model(ids)["logits"].square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert model.head.output.weight is model.embeddings.token.weight
    assert blockc.compile(spec, weights=saved(model), set={"text": None}, against=model).manifest.against


def test_inputs_that_it_would_ignore_are_refused(write_spec):
    model, x = blockc.trainable(write_spec()), torch.randn(1, 3, 32)
    for inputs, words in [
        ({"attn_mask": torch.zeros(3, 3)}, "no input `attn_mask`"),
        ({"attention_mask": torch.ones(1, 3, dtype=torch.bool)}, "1 for a real token"),
        ({"attention_mask": torch.zeros(1, 3)}, "1 for a real token"),
        ({"attention_mask": torch.ones(1, 4, dtype=torch.int64)}, r"must be \[1, 3\]"),
    ]:
        with pytest.raises(InputError, match=words):
            model(x, **inputs)
    with pytest.raises(InputError, match="apply the adapter again"):
        blockc.trainable(ROOT / "specs/lora.yaml")


@torch.no_grad()
def test_new_parameters_join_a_checkpoint():
    theirs, ids = published("bert", "AutoModel", intermediate_size=40), torch.randint(50, (2, 9))
    changes = {"block.ffn.adapter.size": 4, "head": {"kind": "token_classification", "labels": 3}}
    spec = blockc.import_model("model", "spec.yaml")
    model = blockc.trainable(spec, set=changes, fresh=["head.*", "*.adapter.*"]).eval()
    assert_close(model(ids)["last_hidden_state"], theirs(ids).last_hidden_state)
    for fresh, words in (("head.*", "missing from the checkpoint"), ("haed.*", "matches no parameter")):
        with pytest.raises(InputError, match=words):
            blockc.trainable(spec, set=changes, fresh=fresh)


@pytest.mark.parametrize("name", ["encoder-decoder", "decoder-block", "longformer", "patches", "masked"])
def test_a_trained_module_serves_as_against(name):
    spec, changes = (
        ROOT / f"specs/{name}.yaml",
        {"layers": 1} | ({} if name == "patches" else {"limits.sequence": 40}),
    )
    model = blockc.trainable(spec, set=changes).eval()
    subject = (lambda x: model(x)) if name == "longformer" else model
    assert blockc.compile(spec, weights=saved(model), set=changes, against=subject).manifest.against


def test_a_mask_that_lowers_a_whole_row_changes_nothing(write_spec):
    spec, x, lowered = (
        write_spec(block={"attention": {"mask": True}}),
        torch.randn(1, 4, 32),
        torch.full((4, 4), -1e9),
    )
    model = blockc.trainable(spec)
    expected, engine = (
        model(x)["last_hidden_state"].detach(),
        blockc.load(blockc.compile(spec, weights=saved(model))),
    )
    assert_close(model(x, attn_mask=lowered)["last_hidden_state"].detach(), expected)
    assert_close(engine.run(hidden_states=x, attn_mask=lowered)["last_hidden_state"], expected)


@pytest.mark.slow
def test_the_example_learns_to_sort():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/train.py"], text=True)
    assert float(printed.split("It sorts ")[1].split("%")[0]) >= 99
    assert Path("build/training/blocks.png").read_bytes().startswith(b"\x89PNG")

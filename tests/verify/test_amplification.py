"""A token at which a model amplifies rounding hides no fault."""

import numpy as np
import pytest
import torch

import blockc
from blockc import CheckError
from blockc.backends.onnxruntime import cpu_runner
from blockc.driver.describe import signature_for
from blockc.frontend.weights import load_weights
from blockc.spec import read_spec
from blockc.verify import make_probes
from tests.support import randomised, saved

NAME = "last_hidden_state"


@pytest.fixture
def spec(write_spec):
    block = {"norm": {"placement": "pre"}, "ffn": {"activation": "relu"}}
    return write_spec(layers=1, block=block, embeddings={"vocab": 5000})


@pytest.fixture
def ids(spec):
    """Two that the probes hold once, in the one that `load` replays."""
    file = read_spec(spec, (), None)
    probes = make_probes(file.spec, signature_for(file.spec, load_weights(file).parameters))
    every = np.concatenate([probe.inputs["input_ids"][probe.real] for probe in probes]).tolist()
    return [each for each in every[2:19] if every.count(each) == 1][:2]


@torch.no_grad()
def touchy(spec, token, seed, gain):
    """For one id alone, two hidden units grow large and cancel, and leave their rounding in one channel."""
    torch.manual_seed(seed)
    model = randomised(blockc.trainable(spec))
    weights = model.state_dict()
    weights["embeddings.token.weight"].normal_()[:, 0] = 0
    weights["embeddings.token.weight"][token, 0] = 12
    up, bias, down = (weights[f"layers.0.ffn.{name}"] for name in ("up.weight", "up.bias", "down.weight"))
    up[0] = gain * (torch.eye(32)[0] + 0.03 * torch.randn(32))
    up[1], bias[0], bias[1] = 3 * up[0], -3.5 * gain, -10.5 * gain
    down[:, :2] = 0
    down[1, 0], down[1, 1] = 3, -1
    return model


@pytest.mark.parametrize("where", ["that token", "another", "all"])
def test_a_fault_still_fails(spec, ids, monkeypatch, where):
    """Two of them are far below that token's noise."""

    def faulty(self, inputs):
        found, given = run(self, inputs), inputs["input_ids"]
        at = {"that token": given == ids[0], "another": given == ids[1], "all": ...}[where]
        found[NAME][at] *= -1 if where == "that token" else 1 + 1e-5
        return found

    run = cpu_runner.Session.run
    monkeypatch.setattr(cpu_runner.Session, "run", faulty)
    with pytest.raises(CheckError, match="`last_hidden_state`"):
        blockc.compile(spec, weights=saved(touchy(spec, ids[0], 0, 3000)))


@pytest.mark.parametrize("batch", [1, 3])
def test_sublayers_are_judged_when_a_batch_holds_only_padding(write_spec, ids, batch):
    block = {"norm": {"placement": "pre"}, "attention": {"causal": True}, "ffn": {"activation": "relu"}}
    spec = write_spec(
        layers=1,
        block=block,
        embeddings={"vocab": 5000},
        head={"kind": "language_model"},
        limits={"batch": batch},
    )
    assert blockc.compile(spec, weights=saved(touchy(spec, ids[0], 0, 1000))).manifest.check.sublayers

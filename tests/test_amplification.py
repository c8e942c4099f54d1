"""A token at which a model amplifies rounding raises no false alarm, and hides no fault."""

import numpy as np
import pytest
import torch

import blockc
from blockc import CheckError
from blockc.check import Reference, amplification, expect, make_probes
from blockc.check.budget import errors_by_row
from blockc.check.truth import STREAM, Stage
from blockc.engines import ort_cpu
from blockc.pipeline.describe import signature_for
from blockc.progress import silent
from blockc.spec import read_spec
from blockc.weights import load_weights
from tests.support import TOKENS, randomised, saved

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


@pytest.fixture
def lucky(monkeypatch):
    """The reference's first run happens to round the noisiest token exactly."""

    def answer(self, exact, rounded):
        answers = honest(self, exact, rounded)
        if self.name == "layers.0.ffn" and len(exact) != amplification._RUNS:
            own, truth = answers.rounded["fp32"][STREAM][0], answers.truth[STREAM][0]
            token = np.abs(own - truth).max(axis=1).argmax()
            own[token] = truth[token]
        return answers

    honest = Stage.answer
    monkeypatch.setattr(Stage, "answer", answer)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 60))]
)
def test_right_engines_pass(spec, ids, seed):
    blockc.load(blockc.compile(spec, weights=saved(touchy(spec, ids[0], seed, 300))))


@pytest.mark.parametrize(("gain", "by_sublayer"), [(60, False), (1000, True)])
def test_a_lucky_reference_fails_no_right_engine(spec, ids, lucky, monkeypatch, gain, by_sublayer):
    model = touchy(spec, ids[0], 0, gain)
    with monkeypatch.context() as patch:
        patch.setattr(amplification, "_MOST_TOKENS", 0)
        with pytest.raises(CheckError, match="differs from the reference"):
            blockc.compile(spec, weights=saved(model))
    bundle = blockc.compile(spec, weights="model.pt", against=model)
    assert bool(bundle.manifest.check.sublayers) == by_sublayer
    assert blockc.build(bundle.path).manifest.check.outputs[NAME].passed
    assert blockc.load(bundle).run(input_ids=[ids])[NAME].shape == (1, 2, 32)
    assert blockc.assert_valid(bundle.path / "model.onnx", spec, weights="model.pt").runs


@pytest.mark.parametrize(("which", "size"), [(0, 1e-2), (1, 2e-5)], ids=["at that token", "at another"])
def test_a_fault_at_one_token_still_fails(spec, ids, lucky, monkeypatch, which, size):
    """The second is far smaller than the noise at the first token."""

    def faulty(self, inputs):
        found = run(self, inputs)
        found[NAME][inputs["input_ids"] == ids[which]] *= 1 + size
        return found

    run = ort_cpu.Session.run
    monkeypatch.setattr(ort_cpu.Session, "run", faulty)
    with pytest.raises(CheckError, match="`last_hidden_state` differs from the reference"):
        blockc.compile(spec, weights=saved(touchy(spec, ids[0], 0, 300)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_reruns_round_differently_and_add_no_noise(write_spec, precision):
    file = read_spec(write_spec(**TOKENS, block={"ffn": {"experts": {"count": 4, "top_k": 2}}}), (), None)
    reference = Reference(file.spec, load_weights(file).rounded(precision))
    probes = make_probes(file.spec, signature_for(file.spec, reference.parameters))[:1]
    first = expect(file, reference, probes, [precision], silent)
    runs = amplification.model_rerun(reference, first.rows, first.answers)(0, precision)
    own, again = (
        np.median(errors_by_row(NAME, x.rounded[precision][NAME], x)[0]) for x in (first.answers, runs)
    )
    assert 0.7 < again / own < 1.4
    assert len({each.tobytes() for each in runs.rounded[precision][NAME]}) == amplification._RUNS

"""A token at which a model amplifies rounding raises no false alarm, and hides no fault."""

import numpy as np
import pytest
import torch

import blockc
from blockc import CheckError
from blockc.backends.onnxruntime.cpu_runner import CpuRunner
from blockc.driver.describe import signature_for
from blockc.dtypes import DType
from blockc.frontend.weights import load_weights
from blockc.progress import silent
from blockc.spec import read_spec
from blockc.verify import Reference, amplification, expect, make_probes
from blockc.verify.reference_runner import STREAM, Stage
from blockc.verify.tolerance import errors_by_row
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


def be_lucky(monkeypatch, by_sublayer=False):
    """The reference's first run happens to round the noisiest token exactly."""

    def answer(self, exact, rounded):
        answers = honest(self, exact, rounded)
        is_first = self.name == "layers.0.ffn" and len(exact) != amplification._RUNS
        if is_first and (exact[0][STREAM].dtype == np.float32) == by_sublayer:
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


@pytest.mark.parametrize("by_sublayer", [False, True])
def test_a_lucky_reference_fails_no_right_engine(spec, ids, monkeypatch, by_sublayer):
    be_lucky(monkeypatch, by_sublayer)
    model = touchy(spec, ids[0], 0, 1000)
    with monkeypatch.context() as patch:
        patch.setattr(amplification, "_MAX_TOKENS", 0)
        with pytest.raises(
            CheckError, match="wrong is `layers.0.ffn`" if by_sublayer else "differs from the"
        ):
            blockc.compile(spec, weights=saved(model))
    bundle = blockc.compile(spec, weights="model.pt", against=model)
    assert bool(bundle.manifest.check.sublayers) == by_sublayer
    assert blockc.build(bundle.path).manifest.check.outputs[NAME].passed
    assert blockc.load(bundle).run(input_ids=[ids])[NAME].shape == (1, 2, 32)
    assert blockc.assert_valid(bundle.path / "model.onnx", spec, weights="model.pt").runs


@pytest.mark.parametrize("runner", [CpuRunner, blockc.Engine], ids=["first", "later"])
@pytest.mark.parametrize("where", ["that token", "another", "all"])
def test_a_fault_still_fails(spec, ids, monkeypatch, runner, where):
    """In the comparison that finds the token or a later one. Two are far below that token's noise."""

    def faulty(self, *arguments, **named):
        found, given = run(self, *arguments, **named), np.asarray((named or arguments[0])["input_ids"])
        at = {"that token": given == ids[0], "another": given == ids[1], "all": ...}[where]
        found[NAME][at] *= -1 if where == "that token" else 1 + 1e-5
        return found

    be_lucky(monkeypatch)
    run = runner.run
    monkeypatch.setattr(runner, "run", faulty)
    with pytest.raises(CheckError, match="`last_hidden_state` differs from the reference"):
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


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_reruns_round_differently_and_add_no_noise(write_spec, monkeypatch, precision):
    file = read_spec(write_spec(**TOKENS, block={"ffn": {"experts": {"count": 4, "top_k": 2}}}), (), None)
    reference = Reference(file.spec, load_weights(file).rounded(DType(precision)))
    probes = make_probes(file.spec, signature_for(file.spec, reference.parameters))[:1]
    first = expect(file, reference, probes, [precision], silent)
    monkeypatch.setattr(amplification, "_TOKENS_AT_ONCE", 100)
    parts = list(amplification.model_rerun(reference, first.rows, first.answers)(0, precision))
    assert [len(part.truth[NAME]) for part in parts] == [5, 5, 5, 1]
    runs = sum(parts[1:], parts[0])
    own, again = (
        np.median(errors_by_row(NAME, x.rounded[precision][NAME], x)[0]) for x in (first.answers, runs)
    )
    assert 0.7 < again / own < 1.4
    assert len({each.tobytes() for each in runs.rounded[precision][NAME]}) == amplification._RUNS

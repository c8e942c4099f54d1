from pathlib import Path

import numpy as np
import pytest
import torch

import blockc
from blockc import CheckError, InputError
from examples import own_model
from tests.support import MASK, TOKENS, cli, randomised, saved, states, torch_encoder


@pytest.fixture
def model():
    return torch_encoder()


def golden(model, **changes):
    x, padding = states(5, 9, 32), MASK[:5] == 0
    output = model(torch.from_numpy(x), src_key_padding_mask=torch.from_numpy(padding)).detach().numpy()
    arrays = {"hidden_states": x, "key_padding_mask": padding, "last_hidden_state": output} | changes
    np.savez("golden.npz", **{name: array for name, array in arrays.items() if array is not None})
    return "golden.npz"


@pytest.mark.parametrize(
    ("key", "wrong", "right"),
    [
        ("block.ffn.activation", "gelu", "relu"),
        ("block.attention.heads", 8, "4"),
        ("block.norm.placement", "post", "pre"),
        ("block.attention.causal", True, "false"),
        ("block.norm.eps", 1e-6, "1e-05"),
        ("block.attention.window", 30, "null"),
    ],
)
def test_a_wrong_key_is_named_with_its_right_value(key, wrong, right):
    model = randomised(own_model.Encoder())
    with pytest.raises(CheckError, match=f"they match with `{key}: {right}`"):
        blockc.compile(own_model.SPEC, "out", weights=saved(model), against=model, set={key: wrong})
    assert not Path("out").exists()


def test_a_wrong_key_in_one_layers_override(write_spec, model):
    spec = write_spec(overrides=[{"layers": 1, "ffn": {"activation": "gelu_tanh"}}])
    with pytest.raises(CheckError, match=r"`overrides.0.ffn.activation: gelu`"):
        blockc.compile(spec, weights=saved(model), against=model)


def test_two_wrong_keys_get_no_false_cure(write_spec, model):
    spec = write_spec(block={"attention": {"heads": 2}, "ffn": {"activation": "gelu_tanh"}})
    with pytest.raises(CheckError, match=r"no single change.*nearest is `block.attention.heads: 4`"):
        blockc.compile(spec, weights=saved(model), against=model)


def test_other_weights_fail(write_spec, model):
    with pytest.raises(CheckError, match="same weights"):
        blockc.compile(write_spec(), weights=saved(model), against=torch_encoder())


def test_a_model_that_gives_nan_fails(write_spec, model):
    with pytest.raises(CheckError, match="is not finite"):
        blockc.compile(write_spec(), weights=saved(model), against=lambda x: x * torch.nan)


def test_a_sequence_first_module_in_training_mode_matches_and_is_left_alone(write_spec):
    model = torch_encoder(batch_first=False).train()
    model.layers[0].eval()
    bundle = blockc.compile(write_spec(), weights=saved(model), against=model)
    assert "called as [sequence, batch]" in bundle.manifest.against.subject
    assert (model.training, model.layers[0].training, model.layers[1].training) == (True, False, True)


def test_a_half_precision_module_is_compared_in_fp32(write_spec, model):
    assert blockc.compile(write_spec(), weights=saved(model.bfloat16()), against=model).manifest.against
    assert model.layers[0].linear1.weight.dtype == torch.bfloat16


def test_a_function_can_supply_the_causal_mask(write_spec, model):
    spec, causal = (
        write_spec(block={"attention": {"causal": True}}),
        torch.nn.Transformer.generate_square_subsequent_mask,
    )
    assert blockc.compile(
        spec, weights=saved(model), against=lambda x: model(x, causal(x.shape[1]))
    ).manifest.against


@pytest.mark.parametrize(
    ("subject", "words"),
    [
        (lambda x, y: x, "calling your model"),
        (lambda x: x[..., :3], "has shape"),
        (lambda x: {"logits": x}, "no output to compare"),
        (lambda x: x.bfloat16(), "neither float32"),
        (7, "give a module"),
        (torch.nn.Identity, "instance"),
        (torch.nn.functional.dropout, "two results"),
        ("model.pt", "another kind of archive"),
        ("absent.npz", "cannot read"),
    ],
)
def test_subjects_that_cannot_be_compared(write_spec, model, subject, words):
    with pytest.raises(InputError, match=words):
        blockc.compile(write_spec(), weights=saved(model), against=subject)


def test_random_weights_cannot_be_compared(write_spec, model):
    with pytest.raises(InputError, match="random weights"):
        blockc.compile(write_spec(), against=model)


def test_recordings_from_the_command_line(write_spec, model):
    arguments = ["compile", write_spec(), "--weights", saved(model), "--against", golden(model)]
    assert "the spec matches golden.npz" in cli(*arguments).stdout
    wrong = cli(*arguments, "--set", "block.ffn.activation=relu")
    assert wrong.returncode == 1
    assert "`block.ffn.activation: gelu`" in wrong.stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"last_hidden_state": None}, "no output to compare"),
        ({"last_hidden_states": np.ones(1)}, "did you mean `last_hidden_state`"),
        ({"last_hidden_state": np.ones((5, 9, 3))}, "has shape"),
        ({"hidden_states": None}, "is missing"),
        ({"hidden_states": np.array([{}])}, "cannot read"),
        ({"key_padding_mask": np.ones((5, 9), bool)}, "no row of two real tokens"),
    ],
)
def test_recordings_that_prove_nothing(write_spec, model, changes, words):
    with pytest.raises(InputError, match=words):
        blockc.compile(write_spec(), weights=saved(model), against=golden(model, **changes))


def test_without_against_the_summary_lists_what_is_unconfirmed(write_spec, model):
    summary = blockc.compile(write_spec(block={"norm": {"eps": 1e-5}}), weights=saved(model)).summary()
    assert "the spec only" in summary
    assert (
        "heads=4, causal=false, window=none, scale=1/sqrt(head_size), placement=pre, activation=gelu\n"
        in summary
    )


def test_a_window_that_only_long_inputs_show(write_spec, model):
    def windowed(x):
        return model(x, (torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])).abs() >= 32)

    with pytest.raises(CheckError, match=r"(?s)up to 48 tokens.*`block.attention.window: 32`"):
        blockc.compile(write_spec(), weights=saved(model), against=windowed)


def test_a_model_that_cannot_reach_the_limit(write_spec, model):
    with pytest.raises(InputError, match=r"set `limits\.sequence`"):
        blockc.compile(
            write_spec(), weights=saved(model), against=lambda x: model(x + torch.zeros(30, 1)[: x.shape[1]])
        )


def test_what_a_function_leaves_out_stays_unconfirmed(write_spec):
    spec = write_spec(**TOKENS)
    model = randomised(blockc.trainable(spec))
    summary = blockc.compile(
        spec, weights=saved(model), against=lambda x: model(x)["last_hidden_state"].numpy()
    ).summary()
    assert "with all token types 0, on up to 48 tokens" in summary
    assert "not confirmed: head.pool=mean, head.normalize=true" in summary

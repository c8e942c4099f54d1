"""With a module or a recording to compare with, import fills a draft's blanks by itself."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import blockc
from blockc import CheckError, InputError
from tests.support import assert_close, cli, published, randomised, saved, torch_encoder
from tests.support.own_models import Llama, NanoGpt, TimmVit


def proven(source, against):
    """The spec's keys, and the engine."""
    spec = blockc.import_model(source, "own.yaml", against=against, force=True)
    bundle = blockc.compile(spec)
    assert bundle.manifest.proof.subject != "transformers"
    assert not bundle.manifest.unconfirmed
    return yaml.safe_load(spec.read_text()), blockc.load(bundle)


def drafted(content):
    return blockc.import_model(saved(content), "draft.yaml", force=True).read_text()


@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_nanogpt(bias):
    model, ids = randomised(NanoGpt(bias=bias)), torch.randint(65, (2, 48))
    tensors = {f"_orig_mod.{name}": x for name, x in model.state_dict().items()}
    spec, engine = proven(saved({"model": tensors, "iter_num": 7}), model)
    assert spec["head"]["tied"]
    assert_close(engine.run(input_ids=ids)["logits"][:, -1:], model(ids)[0])


@pytest.mark.parametrize("window", [None, 32])
@torch.no_grad()
def test_llama_with_interleaved_pairs(window):
    model, ids = randomised(Llama(window=window)), torch.randint(90, (2, 70))
    spec, engine = proven(saved(model), model)
    assert spec["positions"] == {"kind": "rotary", "pairs": "interleaved", "base": 5e4}
    assert spec["limits"] == {"sequence": 70}
    assert_close(engine.run(input_ids=ids)["logits"], model(ids))


@pytest.mark.parametrize(
    "settings", [{}, {"image": (8, 24), "channels": 1, "registers": 2, "averages": True}]
)
@torch.no_grad()
def test_timms_vit_with_layer_scale(settings):
    model = randomised(TimmVit(**settings))
    pixels = torch.randn(2, settings.get("channels", 3), *model.image)
    assert_close(proven(saved(model), model)[1].run(pixel_values=pixels)["logits"], model(pixels))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch_encoder(heads=2, norm_first=False, activation="relu", batch_first=False),
        lambda: published("gpt_neox", intermediate_size=40),
        pytest.param(
            lambda: published("phi3", intermediate_size=40, num_key_value_heads=2), marks=pytest.mark.slow
        ),
        pytest.param(lambda: published("bert", "AutoModel", intermediate_size=40), marks=pytest.mark.slow),
        pytest.param(lambda: published("gpt2"), marks=pytest.mark.slow),
    ],
    ids=["torch", "neox", "phi3", "bert", "gpt2"],
)
def test_modules_that_others_wrote(make):
    model = make()
    engine = proven(saved(model), model)[1]
    assert blockc.compile("own.yaml", against=model).manifest.against
    assert engine.bundle.manifest.parameters <= sum(x.numel() for x in model.parameters())


@torch.no_grad()
def test_a_recording_on_the_command_line():
    model, ids = randomised(Llama(theta=1e4)), torch.randint(90, (2, 24))
    np.savez("calls.npz", input_ids=ids, logits=model(ids))
    done = cli("import", saved(model), "--against", "calls.npz")
    assert "Next, run: blockc compile" in done.stdout, done.stderr
    bundle = blockc.compile("model.yaml")
    assert "matched calls.npz at import" in bundle.summary()
    assert_close(blockc.load(bundle).run(input_ids=ids[:, :9])["logits"], model(ids[:, :9]))


@torch.no_grad()
def test_recordings_without_a_lone_token():
    vit, pixels = randomised(TimmVit()), torch.randn(4, 3, 16, 16)
    np.savez("vit.npz", pixel_values=pixels, logits=vit(pixels))
    assert proven(saved(vit), "vit.npz")[0]["block"]["attention"]["heads"] == 6
    gpt, ids = randomised(NanoGpt()), torch.randint(65, (4, 20))
    np.savez("gpt.npz", input_ids=ids, logits=gpt(ids)[0])
    assert proven(saved(gpt), "gpt.npz")[0]["block"]["attention"]["heads"] == 3


def test_a_model_that_no_spec_describes_is_refused():
    model = torch_encoder(layers=1, heads=1, width=8, hidden=12, activation=torch.nn.functional.mish)
    with pytest.raises(CheckError, match="no values for the draft's blanks"):
        blockc.import_model(saved(model), "own.yaml", against=model)
    assert not Path("own.yaml").exists()


def test_a_subject_that_cannot_be_compared():
    source = saved(torch_encoder(layers=1))
    with pytest.raises(InputError, match="`against` is a int"):
        blockc.import_model(source, against=3)
    with pytest.raises(InputError, match=r"cannot read absent\.npz"):
        blockc.import_model(source, against="absent.npz")
    model = published("gpt2")
    with pytest.raises(InputError, match="no blanks"):
        blockc.import_model("model", against=model)


def test_a_draft_of_nanogpt_places_everything_and_takes_the_saved_heads():
    text = drafted(
        {"model": NanoGpt().state_dict(), "model_args": {"n_head": 3}, "args": argparse.Namespace(n_head=3)}
    )
    assert "heads: 3" in text
    assert "attention.output: transformer.h.{i}.attn.c_proj" in text
    assert "map these" not in text
    assert "heads: ???" in drafted({"model": NanoGpt().state_dict(), "a": {"n_head": 3}, "b": {"n_head": 12}})


def test_a_draft_of_timms_vit_states_only_what_it_knows():
    spec = yaml.safe_load(drafted(TimmVit()))
    assert spec["patches"] == {"size": 4, "image": 16, "channels": 3}
    assert spec["final_norm"]
    assert spec["block"]["layer_scale"]
    assert spec["block"]["norm"]["placement"] == spec["head"]["kind"] == "???"
    assert "ignore" not in spec["weights"]["layout"]


class Pooled(torch.nn.Module):
    def __init__(self, *head, normalize=False):
        super().__init__()
        self.embedding, self.encoder = torch.nn.Embedding(50, 32), torch_encoder()
        self.head, self.normalize = torch.nn.Sequential(*head), normalize

    def forward(self, ids):
        x = self.head(self.encoder(self.embedding(ids)).mean(1)).squeeze(-1)
        return torch.nn.functional.normalize(x) if self.normalize else x


@pytest.mark.parametrize(
    "make",
    [
        lambda: Pooled(torch.nn.Linear(32, 16), normalize=True),
        pytest.param(
            lambda: Pooled(torch.nn.Linear(32, 32, bias=False), normalize=True), marks=pytest.mark.slow
        ),
        lambda: Pooled(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)),
    ],
    ids=["projection", "square projection", "two layers and one score"],
)
@torch.no_grad()
def test_heads_with_dense_layers(make):
    model, ids = randomised(make()), torch.randint(50, (2, 9))
    spec, engine = proven(saved(model), model)
    assert "ignore" not in spec["weights"]["layout"]
    *_, found = engine.run(input_ids=ids).values()
    assert_close(found.squeeze(), model(ids))


@pytest.mark.slow
@torch.no_grad()
def test_a_window_of_any_width_is_found():
    model = randomised(Llama(window=45))
    assert proven(saved(model), model)[0]["block"]["attention"]["window"] == 45


@torch.no_grad()
def test_a_recording_vouches_for_no_longer_row():
    model, ids = randomised(Llama(window=32)), torch.randint(90, (2, 16))
    np.savez("short.npz", input_ids=ids, logits=model(ids))
    assert proven(saved(model), "short.npz")[0]["limits"] == {"sequence": 16}
    assert "window=none" in blockc.compile("own.yaml", set={"limits.sequence": 64}).summary()

"""The mask for each call, cross-attention, and encoder-decoder models, against `torch.nn` and BART."""

import numpy as np
import onnx_ir
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import blockc
from blockc import CheckError, InputError
from blockc.ir import ops
from blockc.onnx.attention import masks
from tests.support import (
    MASK,
    ROOT,
    assert_close,
    assert_padding_rule,
    changing,
    edit_json,
    imported,
    published,
    randomised,
    saved,
    states,
    torch_encoder,
)

BART = {"decoder_layers": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 40, "decoder_ffn_dim": 24}
MEMORY_MASK = np.array(
    [
        [int(mark) for mark in row]
        for row in ["1111100", "0011111", "1010011", "1111111", "0001000", "1100000"]
    ]
)
CROSS = {"attention": {"causal": True}, "cross_attention": True}


def causal(x):
    return nn.Transformer.generate_square_subsequent_mask(x.shape[1])


@pytest.mark.parametrize("form", ["boolean", "additive", "for each row", "very negative"])
@torch.no_grad()
def test_a_mask_for_each_call_means_what_it_does_in_pytorch(build, options, form):
    model, x = torch_encoder(), states(*MASK.shape, 32)
    engine = build(options, block={"attention": {"mask": True}}, weights={"source": saved(model)})
    hidden = (torch.rand(6, 9, 9) < 0.4) & ~torch.eye(9, dtype=torch.bool)
    mask = {
        "boolean": hidden[0],
        "additive": torch.randn(9, 9).masked_fill(hidden[0], -torch.inf),
        "for each row": hidden,
        "very negative": hidden * torch.finfo(torch.float32).min,
    }[form]
    found = engine.run(hidden_states=x, key_padding_mask=MASK == 0, attn_mask=mask)["last_hidden_state"]
    torch.backends.mha.set_fastpath_enabled(False)  # it takes any number but 0 to hide a key
    try:
        for row, real in enumerate(MASK[:5] == 1):
            own = mask.expand(6, 9, 9)[row][real][:, real]
            assert_close(found[row, real], model(torch.tensor(x[None, row, real]), own)[0])
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    assert_padding_rule(engine, model, x)


def test_masks_that_are_unclear_or_hide_everything(build):
    engine, x = build(block={"attention": {"mask": True}}), states(2, 3, 32)
    blind = engine.run(hidden_states=x, attn_mask=np.ones((3, 3), bool))["last_hidden_state"]
    alone = engine.run(hidden_states=x[:, 2:], attn_mask=[[True]])["last_hidden_state"]
    assert_close(blind[:, 2:], alone)
    for mask, words in [
        (np.ones((3, 3), int), "its meaning is unclear"),
        (np.zeros((8, 3, 3)), "all heads share it"),
        (np.full((3, 3), np.nan), "NaN or"),
    ]:
        with pytest.raises(InputError, match=words):
            engine.run(hidden_states=x, attn_mask=mask)
    with pytest.raises(InputError, match=r"`block\.attention\.mask: true`"):
        build().run(hidden_states=x, attn_mask=np.zeros((3, 3)))


@pytest.mark.parametrize("placement", ["pre", "post"])
@torch.no_grad()
def test_torchs_decoder_under_the_padding_rule(build, options, placement):
    layer = nn.TransformerDecoderLayer(
        32, 4, 128, activation="gelu", batch_first=True, norm_first=placement == "pre"
    )
    model = randomised(nn.TransformerDecoder(layer, 2))

    def oracle(x, memory):
        return model(x, memory, causal(x))

    block = CROSS | {"norm": {"placement": placement}}
    engine = build(
        options | {"against": oracle},
        block=block,
        weights={"source": saved(model), "layout": "torch-decoder"},
    )
    x, memory = states(*MASK.shape, 32), states(*MEMORY_MASK.shape, 32)[::-1].copy()
    x[MASK == 0], memory[MEMORY_MASK == 0] = np.nan, np.nan
    found = engine.run(
        hidden_states=x,
        attention_mask=MASK,
        encoder_hidden_states=memory,
        encoder_key_padding_mask=MEMORY_MASK == 0,
    )["last_hidden_state"]
    assert not found[MASK == 0].any()
    for row, (real, seen) in enumerate(zip(MASK[:5] == 1, MEMORY_MASK[:5] == 1, strict=True)):
        assert_close(
            found[row, real],
            oracle(torch.tensor(x[None, row, real]), torch.tensor(memory[None, row, seen]))[0],
        )
    for inputs, words in [
        ({}, "`encoder_hidden_states` is missing"),
        ({"encoder_hidden_states": states(1, 4, 32)}, "1 and 6 rows"),
        ({"encoder_hidden_states": states(6, 49, 32)}, r"higher `limits\.memory`"),
    ]:
        with pytest.raises(InputError, match=words):
            engine.run(hidden_states=x, attention_mask=MASK, **inputs)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@torch.no_grad()
def test_torchs_whole_transformer(build):
    model = randomised(nn.Transformer(32, 4, 3, 2, 128, activation="gelu", batch_first=True, norm_first=True))
    encoder = {"layers": 3, "block": {"attention": {"heads": 4}}, "final_norm": True}
    engine = build(block=CROSS, encoder=encoder, final_norm=True, weights={"source": saved(model)})
    assert {
        "encoder.heads",
        "encoder.placement",
        "cross_attention.heads",
    } <= engine.bundle.manifest.unconfirmed.keys()
    source, target = torch.randn(2, 9, 32), torch.randn(2, 5, 32)
    found = engine.run(hidden_states=source, decoder_hidden_states=target)["last_hidden_state"]
    assert_close(found, model(source, target, tgt_mask=causal(target)))


@torch.no_grad()
def test_bart_reads_each_prompt_once(options, monkeypatch):
    model, prompts = published("bart", "AutoModelForSeq2SeqLM", **BART), [[5, 9, 7, 30, 2], [4], [17, 3] * 20]
    edit_json("model/generation_config.json", forced_bos_token_id=7)
    engine, calls = imported(against=model, **options), []
    encode = engine.model.encoder.runner.run
    monkeypatch.setattr(
        engine.model.encoder.runner, "run", lambda inputs: calls.append(inputs) or encode(inputs)
    )
    settings = {"max_new_tokens": 13, "forced_bos_token_id": 7, "forced_eos_token_id": None}
    expected = [model.generate(torch.tensor([prompt]), **settings)[0, 2:].tolist() for prompt in prompts]
    assert engine.generate(prompts, 12) == expected
    assert len(calls) == 1
    scopes = {node.name for node in onnx_ir.load(engine.bundle.path / "step.onnx").graph}
    assert not [name for name in scopes if "encoder" in name or "cross_attention.key" in name]

    source, target = torch.tensor(prompts[:1]), torch.tensor([[2, 7, 11, 4]])
    logits = model(source, decoder_input_ids=target).logits
    assert_close(engine.run(input_ids=source, decoder_input_ids=target)["logits"], logits)
    assert_close(engine.new_cache(sources=source).extend(target), logits[:, -1])
    for call, words in {
        engine.new_cache: "0 `sources` for 1 rows",
        lambda: engine.generate([[1] * 65], 1): "the encoder takes 64",
        lambda: engine.generate([[1]], 64): "lower `max_new_tokens` to 63",
    }.items():
        with pytest.raises(InputError, match=words):
            call()


@torch.no_grad()
def test_bart_as_it_was_first_published():
    model = published("bart", "AutoModelForSeq2SeqLM", **BART)
    tensors = {name: x.clone() for name, x in model.state_dict().items() if name != "final_logits_bias"}
    save_file(tensors | {"model.encoder.version": torch.ones(1)}, "model/model.safetensors")
    ids = torch.randint(4, 50, (2, 9))
    assert_close(imported().run(input_ids=ids)["logits"], model(ids).logits - model.final_logits_bias)


@pytest.mark.parametrize("stage", ["encoder.layers.1.attention", "layers.0.cross_attention"])
def test_a_fault_is_located_on_either_side(plant, stage):
    plant(stage, changing(ops.Attention, scale=0.1))
    with pytest.raises(CheckError, match=f"first stage that is wrong is `{stage}`"):
        blockc.compile(ROOT / "specs/encoder-decoder.yaml")


def test_each_sublayer_of_a_step_can_be_judged(monkeypatch):
    monkeypatch.setattr("blockc.verify.comparison.tight", lambda *_: False)
    check = blockc.compile(ROOT / "specs/encoder-decoder.yaml", set={"limits.memory": 30}).passed_check()
    assert check.sublayers["encoder.final_norm"].passed
    assert check.steps["logits"].passed


def test_against_finds_the_heads_of_cross_attention(write_spec):
    model = randomised(blockc.trainable(write_spec(block={"cross_attention": {"heads": 2}})))
    with pytest.raises(CheckError, match=r"they match with `block\.cross_attention\.heads: 2`"):
        blockc.compile(write_spec(block={"cross_attention": True}), weights=saved(model), against=model)


def test_the_probes_see_padding_in_the_memory(write_spec, monkeypatch):
    crossed = masks.CrossAttention.__init__

    def careless(self, rows, memory):
        crossed(self, rows, memory)
        self._mask = self.emit.Or(self._mask, self.emit.Not(self._mask))

    monkeypatch.setattr(masks.CrossAttention, "__init__", careless)
    with pytest.raises(CheckError, match=r"`layers\.0\.cross_attention`"):
        blockc.compile(write_spec(block=CROSS))

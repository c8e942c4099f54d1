"""Checkpoints that hold several models or go by another name, and those that no family can describe."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import blockc
from blockc import InputError
from blockc.spec import buckets, read_spec
from blockc.spec.model import Disentangled, RelativeBias, Terms
from tests.support import assert_close, edit_json, published, randomised

SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}


def engine_of(**options):
    bundle = blockc.compile(blockc.import_model("model", force=True, **options))
    assert bundle.manifest.proof
    return blockc.load(bundle)


@torch.no_grad()
def test_both_towers_of_clip():
    config = transformers.CLIPConfig(
        text_config=SIZES | {"vocab_size": 50, "bos_token_id": 48, "eos_token_id": 49},
        vision_config=SIZES | {"hidden_size": 24, "image_size": 8, "patch_size": 4},
        projection_dim=12,
    )
    model = randomised(transformers.CLIPModel(config))
    model.save_pretrained("model")
    with pytest.raises(InputError, match="--family clip-text or --family clip-vision"):
        blockc.import_model("model")
    # CLIP's tokenizer pads with the end token, and its users often pass no mask.
    ids, pixels = torch.tensor([[48, 5, 6, 49, 49, 49], [48, 7, 8, 9, 3, 49]]), torch.randn(2, 3, 8, 8)
    texts = engine_of(family="clip-text").run(input_ids=ids)["sentence_embedding"]
    images = engine_of(family="clip-vision").run(pixel_values=pixels)["sentence_embedding"]
    assert_close(texts, model.get_text_features(ids).pooler_output)
    assert_close(images, model.get_image_features(pixels).pooler_output)


@torch.no_grad()
def test_the_language_model_of_a_gemma3_that_reads_images():
    text = SIZES | {"vocab_size": 50, "head_dim": 8, "num_key_value_heads": 2, "sliding_window": 4}
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = randomised(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained("model")
    ids = torch.randint(3, 50, (1, 20))
    assert_close(engine_of().run(input_ids=ids)["logits"], model(ids).logits)


@torch.no_grad()
def test_the_encoder_of_a_whole_t5():
    model, ids = published("t5", "AutoModelForSeq2SeqLM", **T5), torch.randint(50, (2, 150))
    found = engine_of(family="t5-encoder").run(input_ids=ids)["last_hidden_state"]
    assert_close(found, model.encoder(ids).last_hidden_state)


@torch.no_grad()
def test_a_family_with_a_bias_table_in_each_layer_is_a_few_lines():
    Path("umt5.yaml").write_text(
        "model_type: umt5\nextends: t5-encoder\nclasses: {none: UMT5EncoderModel}\n"
        "let: {attention: {relative_bias: {shared: false}}}\n"
    )
    model, ids = published("umt5", "UMT5EncoderModel", **T5), torch.randint(50, (2, 150))
    assert_close(engine_of(family="umt5.yaml").run(input_ids=ids)["last_hidden_state"], model(ids)[0])


@pytest.mark.parametrize("model_type", ["dinov2", "dinov2_with_registers"])
@pytest.mark.parametrize("image", [(8, 8), (28, 12)])
@torch.no_grad()
def test_dinov2_at_its_processors_size(model_type, image):
    model, pixels = published(model_type, "AutoModel", image_size=20, patch_size=4), torch.randn(2, 3, *image)
    Path("model/preprocessor_config.json").write_text("{}")
    edit_json(
        "model/preprocessor_config.json",
        do_center_crop=True,
        crop_size={"height": image[0], "width": image[1]},
    )
    assert_close(engine_of().run(pixel_values=pixels)["last_hidden_state"], model(pixels).last_hidden_state)


def test_gte_under_its_published_name_and_scaling():
    """Its authors' code divides the frequencies of a base 8 times larger by 8 ** (2 / head size)."""
    published("gte", "AutoModel", intermediate_size=40)
    changes = {
        "model_type": "new",
        "architectures": ["NewModel"],
        "auto_map": {"AutoModel": "modeling.NewModel"},
    }
    changes |= {"rope_theta": 20000, "position_embedding_type": "rope", "pack_qkv": True}
    edit_json("model/config.json", drop=["rope_parameters"], **changes)
    assert engine_of()
    edit_json("model/config.json", rope_scaling={"type": "ntk", "factor": 8.0})
    rotary = read_spec(blockc.import_model("model", force=True)).spec.layers[0].attention.rotary
    np.testing.assert_allclose(rotary.frequencies, 160000 ** -(np.arange(4) / 4) / 8**0.25)


@pytest.mark.parametrize(
    ("model_type", "part"),
    [
        ("mamba", "state-space or recurrent layers"),
        ("deepseek_v3", "multi-head latent attention"),
        ("qwen2_moe", "shared experts"),
        ("gpt_oss", "attention sinks"),
        ("swin", "a position bias in two dimensions"),
        ("whisper", "convolutions"),
        ("resnet", "batch norms"),
    ],
)
def test_a_refusal_names_the_part_that_a_spec_lacks(model_type, part):
    transformers.AutoConfig.for_model(model_type).save_pretrained("model")
    with pytest.raises(InputError, match=f"no family file can describe it.*{part}") as caught:
        blockc.import_model("model")
    assert "--family" not in str(caught.value)


@pytest.mark.parametrize(
    ("model_type", "doubt"), [("albert", "show no part"), ("deit", "show no part"), ("own", "cannot tell")]
)
def test_a_refusal_offers_a_family_file_only_if_one_may_work(model_type, doubt):
    Path("model").mkdir()
    Path("model/config.json").write_text(f'{{"model_type": "{model_type}"}}')
    with pytest.raises(InputError, match=f"(?s){doubt}.*--family"):
        blockc.import_model("model")


def test_buckets_are_those_of_transformers():
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position
    from transformers.models.t5.modeling_t5 import T5Attention

    behind = torch.arange(-2100, 2100)
    for count in (4, 9, 16, 32, 64, 128, 256):
        for distance in (count + 1, 2 * count, 4 * count, 1000, 2048):
            for causal in (False, True):
                found = buckets.bias_buckets(RelativeBias(count, distance, True), causal, behind.numpy())
                assert (
                    found.tolist()
                    == T5Attention._relative_position_bucket(-behind, not causal, count, distance).tolist()
                )
            rows = (make_log_bucket_position(behind, count, distance).long() + count).clamp(0, 2 * count - 1)
            table = Disentangled(distance, count, Terms.BOTH, False, False)
            assert buckets.disentangled_rows(table, behind.numpy()).tolist() == rows.tolist()


@pytest.mark.parametrize(
    ("model_type", "settings", "part"),
    [
        ("beit", {"use_relative_position_bias": True}, "two dimensions"),
        ("siglip", {}, "pooling by attention"),
    ],
)
def test_a_config_with_lists_by_layer_still_shows_what_is_lacking(model_type, settings, part):
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained("model")
    with pytest.raises(InputError, match=part):
        blockc.import_model("model")

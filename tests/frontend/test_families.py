"""Every family file against transformers. A file joins these tests by being there."""

import re
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import blockc
from blockc.frontend.importer.family import shipped_families
from tests.support import assert_close, edit_json, imported, published

FAMILIES = {family.path.stem: family for family in shipped_families()}
CLASSES = {
    None: "AutoModel",
    "pooling": "AutoModel",
    "language_model": "AutoModelForCausalLM",
    "masked_language_model": "AutoModelForMaskedLM",
    "question_answering": "AutoModelForQuestionAnswering",
    "sequence_classification": "AutoModelForSequenceClassification",
    "token_classification": "AutoModelForTokenClassification",
}
# Longer than every example's window, and than the original context of those that may pass it.
LENGTH = 37
EXAMPLES = [
    pytest.param(family, model_type, example, id=f"{family.path.stem}-{model_type}-{number}")
    for family in FAMILIES.values()
    for model_type in family.written.model_type
    for number, example in enumerate(family.part("examples", {}))
]
every_example = pytest.mark.parametrize(("family", "model_type", "example"), EXAMPLES)


def model_class(family, head):
    if named := family.written.classes.get(head or "none"):
        return named
    if "encoder" in family.written.spec and head == "language_model":
        return "AutoModelForSeq2SeqLM"
    is_image = head == "sequence_classification" and "patches" in family.written.spec
    return "AutoModelForImageClassification" if is_image else CLASSES[head]


def main_class(family):
    heads = [x for x in ("language_model", "sequence_classification", "pooling") if x in family.heads]
    return model_class(family, next(iter(heads), None))


def output_of(model, name, *inputs, **named):
    found = model(*inputs, **named)
    if "start_logits" in found:
        return torch.stack([found.start_logits, found.end_logits], dim=-1)
    names = ["text_embeds", "image_embeds", "pooler_output"] if name == "sentence_embedding" else [name]
    return next(found[each] for each in names if each in found)


@torch.no_grad()
def assert_matches(engine, model):
    name, wanted = list(engine.signature.outputs)[-1], engine.signature.inputs
    name = "last_hidden_state" if name == "expert_ids" else name
    if "pixel_values" in wanted:
        pixels = torch.randn(wanted["pixel_values"].sized(3, 0))
        assert_close(engine.run(pixel_values=pixels)[name], output_of(model, name, pixels))
        return
    distances = [layer["attention"]["relative_bias"] or {} for layer in engine.bundle.manifest.spec["layers"]]
    length = max(LENGTH, distances[0].get("distance", 0) + 20)
    ids, mask = torch.randint(4, 50, (3, length)), np.ones((3, length), int)
    mask[1, 20:], mask[2, :30] = 0, 0
    if "decoder_input_ids" in wanted:  # BART classifies at the token that ends a text
        ids[0, -1] = ids[1, 19] = ids[2, -1] = model.config.eos_token_id = 2
    extras = {"token_type_ids": ids % model.config.type_vocab_size} if "token_type_ids" in wanted else {}
    if model.config.model_type == "t5" and "decoder_input_ids" in wanted:
        extras = {"decoder_input_ids": ids.flip(0), "decoder_attention_mask": torch.from_numpy(mask)}
    marks = [{"global_attention_mask": (ids % 7 == 0).long()}] if "global_attention_mask" in wanted else []
    for given in (extras | each for each in ({}, *marks)):
        found = engine.run(input_ids=ids, attention_mask=mask, **given)[name]
        expected = [
            output_of(
                model, name, ids[None, row, real], **{key: x[None, row, real] for key, x in given.items()}
            )[0]
            for row, real in enumerate(mask == 1)
        ]
        if found.ndim == 2:
            assert_close(found, torch.stack(expected))
        else:
            assert_close(found[mask == 1], torch.cat(expected))


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_family_has_an_example_with_settings_of_its_own(family):
    defaults, examples = family.part("config", {}), family.part("examples", {})
    assert examples
    assert all(example[key] != defaults.get(key) for example in examples[:1] for key in example)


def assert_head_matches(family, model_type, example, head):
    labels = {"num_labels": 3} if head in ("sequence_classification", "token_classification") else {}
    model = published(model_type, model_class(family, head), **example, **labels)
    is_optional = head == "masked_language_model" or (head == "pooling" and not family.written.classes)
    spec = blockc.import_model("model", head=head if is_optional else None, force=True)
    engine = blockc.load(blockc.compile(spec))
    assert (engine.bundle.manifest.spec["head"] or {}).get("kind") == head
    assert engine.bundle.manifest.proof
    assert_matches(engine, model)


@every_example
def test_each_head_matches_transformers(family, model_type, example):
    for head in (None, *family.heads):
        assert_head_matches(family, model_type, example, head)


def without_its_digest(spec):
    """The proof's digest covers config.json as it is written."""
    return re.sub(r'digest: "?\w+"?', "", spec.read_text())


@every_example
def test_the_spelling_of_the_example_reads_like_that_of_transformers(family, model_type, example):
    """The examples are mostly in the spellings that transformers used to write, and now converts."""
    published(model_type, main_class(family), **example)
    new = without_its_digest(blockc.import_model("model", "new.yaml"))
    converted = ("rope_parameters", "layer_types")
    edit_json("model/config.json", drop=converted, **example)
    assert without_its_digest(blockc.import_model("model", "old.yaml")) == new


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_the_defaults_are_those_of_transformers(family):
    config = transformers.AutoConfig.for_model(family.written.model_type[0]).to_dict()
    stated = {
        key: value for key, value in family.part("config", {}).items() if value is not None and key in config
    }
    assert len(stated) >= 7
    # Qwen forgets its window's size while it does not use it.
    assert stated == {key: stated[key] if config[key] is None else config[key] for key in stated}


@pytest.mark.parametrize(
    ("family", "model_type", "example"),
    [case for case in EXAMPLES if "language_model" in case.values[0].heads],
)
def test_greedy_tokens_match_transformers(family, model_type, example):
    model, prompts = (
        published(model_type, main_class(family), **example),
        [[5, 9, 7, 30, 2, 8, 11], [4], [17, 3]],
    )
    expected = [
        model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False, forced_eos_token_id=None)[
            0, -20:
        ].tolist()
        for prompt in prompts
    ]
    assert imported().generate(prompts, max_new_tokens=20) == expected


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="tensorrt-rtx is not installed")
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.slow
def test_each_family_builds_a_tensorrt_rtx_plan(family):
    published(family.written.model_type[0], main_class(family), **family.part("examples", {})[0])
    bundle = blockc.compile(blockc.import_model("model"), target="tensorrt-rtx")
    assert (bundle.path / "model.plan").stat().st_size > bundle.manifest.parameters


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "modernbert", "electra"])
@torch.no_grad()
def test_a_pretraining_head_is_left_out(name):
    model = published(name, "AutoModelForMaskedLM", **FAMILIES[name].part("examples", {})[0])
    assert_matches(imported(), model.base_model)


@pytest.mark.parametrize(
    ("model_type", "kind", "rename", "buffers"),
    [
        (
            "bert",
            "AutoModel",
            lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"),
            ["embeddings.position_ids"],
        ),
        (
            "gpt2",
            "AutoModelForCausalLM",
            lambda name: name.removeprefix("transformer."),
            ["h.0.attn.bias", "h.0.attn.masked_bias"],
        ),
        (
            "gpt_neox",
            "AutoModelForCausalLM",
            lambda name: name.replace("embed_out", "lm_head"),
            ["gpt_neox.layers.1.attention.rotary_emb.inv_freq"],
        ),
        ("llama", "AutoModelForCausalLM", str, ["model.layers.0.self_attn.rotary_emb.inv_freq"]),
    ],
)
def test_other_spellings_of_tensor_names(tmp_path, model_type, kind, rename, buffers):
    model, path = (
        published(model_type, kind, **({} if model_type == "gpt2" else {"intermediate_size": 40})),
        tmp_path / "model/model.safetensors",
    )
    tensors = {rename(name): tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {name: torch.ones(4) for name in buffers}, path)
    assert_matches(imported(), model)


@pytest.mark.parametrize("name", ["roberta", "longformer", "vit"])
def test_an_imported_spec_passes_against_its_own_model(name):
    model = published(name, "AutoModel", **FAMILIES[name].part("examples", {})[0])
    assert imported(against=model).bundle.manifest.against

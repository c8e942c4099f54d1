import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from blockc import InputError
from blockc.spec import json_schema, read_spec
from tests.support import ROOT
from tests.support.random_specs import random_spec

CLEAN = """name: demo
width: 64
layers: 3
block:
  norm: {kind: rms, placement: post, eps: 0.00001}
  attention:
    heads: 4
    causal: true
  ffn: {activation: gelu, ratio: 2}
"""


def read(content, *settings):
    Path("spec.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_spec("spec.yaml", settings).spec


def refusal(content, *settings):
    with pytest.raises(InputError) as caught:
        read(content, *settings)
    return caught.value


def test_defaults():
    spec = read("{width: 64, layers: 2, block: {attention: {heads: 4}}}")
    layer = spec.layers[1]
    assert (spec.name, spec.positions, spec.final_norm, spec.embeddings, spec.head) == ("spec", *[None] * 4)
    assert (layer.norm.kind, layer.placement, layer.norm.eps, layer.norm.bias) == ("layer", "pre", 1e-5, True)
    assert (layer.ffn.activation, layer.ffn.hidden, layer.ffn.bias) == ("gelu", 256, True)
    stated = {key: value for key, value in vars(layer.attention).items() if value}
    assert stated == {
        "heads": 4,
        "kv_heads": 4,
        "head_size": 16,
        "scale": 0.25,
        "kind": "softmax",
    } | dict.fromkeys(("bias", "output_bias", "input_norm"), True)
    assert (spec.limits.batch, spec.limits.sequence) == (32, 2048)


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.00001", "1e-5"),
        CLEAN.replace("0.00001", "1.0E-5"),
        CLEAN.replace("gelu", "GELU").replace("rms", "RMSNorm").replace("post", "Post-LN"),
        CLEAN.replace("true", "Yes").replace("64", '"64"').replace("heads: 4", "heads: 04"),
        f"---\n{CLEAN}---\n",
        CLEAN.rstrip(),
    ],
    ids=range(9),
)
def test_files_as_people_save_them(variant):
    assert read(variant) == read(CLEAN)


@pytest.mark.parametrize("name", ["no", "1.10", "2024", "modèle"])
def test_names_stay_text(name):
    assert read(CLEAN.replace("demo", name)).name == name


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("heads: 4", "heads: true", 7, "whole number"),
        ("heads: 4", "heads: 4.5", 7, "whole number"),
        ("heads: 4", "heads: 0", 7, "at least 1"),
        ("heads: 4", "heads:", 7, "is empty"),
        ("heads: 4", "heads: 5", 7, "5 heads do not divide the width 64"),
        ("heads: 4", "heads: 4\n    kv_heads: 3", 8, "use 2 or 4"),
        ("heads: 4", "haeds: 4", 7, "did you mean `heads`"),
        ("heads: 4", "heads: 4\n    heads: 8", 8, "on line 7 and on line 8"),
        ("    heads", "\theads", 7, "not tabs"),
        ("layers: 3", "layers: 3\nkv_heads: 2", 4, "belongs at `block.attention.kv_heads`"),
        ("layers: 3", "layers: 1000000000", 3, "at most 1024"),
        ("0.00001", ".nan", 5, "finite number"),
        ("0.00001", "inf", 5, "finite number"),
        ("0.00001", "0", 5, "at least"),
        ("0.00001", "1e-50", 5, "at least"),
        ("kind: rms", "kind: rms, bias: true", 5, "no bias"),
        ("gelu", "gleu", 9, "did you mean"),
        ("gelu", "", 9, "is empty"),
        ("ratio: 2", "ratio: 2, hidden: 9", 9, "keep one"),
        ("ratio: 2", "ratio: 0.001", 9, "comes out as 0"),
        ("demo", "../escape", 1, "folder name"),
        ("demo", "!!python/object/apply:os.mkdir [ran]", 1, "tag"),
        ("demo", "&loop [*loop]", 1, "names no finished"),
        ("name: demo", "overrides: [{layers: 3}]", 1, "none of the layers 0 to 2"),
        ("name: demo", "overrides: [{layers: 0, attention: {heads: 7}}]", 1, "overrides.0.attention.heads"),
        ("name: demo", "overrides: [{layers: 0, ffn: {hiden: 7}}]", 1, "did you mean `hidden`"),
        ("name: demo", "weights: {layout: bert}", 1, "no checkpoint"),
        ("name: demo", "weights: {source: a.pt, seed: 1}", 1, "only random weights"),
        ("name: demo", "final_norm: maybe", 1, "true or false"),
        (
            "name: demo",
            "positions: {kind: learned, size: 8}\nlimits: {sequence: 9}",
            2,
            "8 learned positions",
        ),
        ("causal: true", "relative_bias: {buckets: 32, distance: 4}", 8, "distance"),
        ("causal: true", "causal: true\n    disentangled: {distance: 9}", 9, "causal"),
        ("name: demo", "head: {kind: pooling, dimensions: 65}", 1, "only 64 channels"),
        ("name: demo", "head: {kind: pooling, pool: patch_mean}", 1, "no image"),
        ("name: demo", "head: {kind: pooling, pool: last, include_prompt: false}", 1, "no effect"),
        ("name: demo", "head: {kind: splade}", 1, "needs tokens"),
        (
            "name: demo",
            "embeddings: {vocab: 9, width: 8}\nhead: {kind: language_model, tied: true}",
            2,
            "the token table is 8 wide",
        ),
        (
            "name: demo",
            "embeddings: {vocab: 9}\nhead: {kind: yes_no, yes_token: 9, no_token: 1}",
            2,
            "9 is no token",
        ),
        ("name: demo", "name: demo\n---", 3, "second YAML document"),
    ],
)
def test_refusals_give_place_cause_and_remedy(old, new, line, words):
    error = refusal(CLEAN.replace(old, new))
    problem = next(problem for problem in error.problems if words in str(problem))
    assert (problem.place.file, problem.place.line) == ("spec.yaml", line)
    assert problem.remedy
    assert problem.place.text == CLEAN.replace(old, new).splitlines()[line - 1]
    assert not Path("ran").exists()


def test_all_problems_come_at_once():
    text = (
        CLEAN.replace("heads: 4", "heads: 5").replace("gelu", "nope").replace("causal", "casual")
        + "width: 64\n"
    )
    assert [problem.place.line for problem in refusal(text).problems] == [7, 8, 9, 10]


def test_a_missing_key_does_not_hide_other_problems():
    text = CLEAN.replace("heads: 4", "heads: 5").replace("layers: 3", "layres: 3")
    assert all(
        words in str(refusal(text)) for words in ("`layers` is required", "did you mean", "do not divide")
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "aliases",
        ),
        (
            "a0: &a0 {x: y}\n"
            + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}], k: *a{n}}}\n" for n in range(99)),
            "nesting",
        ),
        ("width: " + "[" * 100_000, "nesting"),
        ("#" * 300_000, "larger than"),
        (b"name: caf\xe9", "UTF-8"),
        ("", "is empty"),
        ("- 1", "cannot be a list"),
    ],
    ids=range(7),
)
def test_files_that_are_not_specs(content, words):
    assert words in str(refusal(content))


def test_control_characters_in_a_message_stay_text():
    message = str(refusal(CLEAN + '"\\e[2Jkey": 1'))
    assert "\x1b" not in message
    assert "\\x1b[2Jkey" in message


def test_a_merge_may_be_overridden():
    text = CLEAN.replace("ffn: {", "ffn: &ffn {") + "overrides: [{layers: 1, ffn: {<<: *ffn, ratio: 3}}]"
    assert [layer.ffn.hidden for layer in read(text).layers] == [128, 192, 128]


def test_later_overrides_win_and_leave_other_keys_alone():
    text = (
        CLEAN
        + 'overrides: [{layers: "::2", ffn: {hidden: 9}},'
        + "{layers: [-1], ffn: {ratio: 1}, attention: {heads: 8}}]"
    )
    found = [
        (x.ffn.hidden, x.attention.heads, x.attention.head_size, x.attention.causal)
        for x in read(text).layers
    ]
    assert found == [(9, 4, 16, True), (128, 4, 16, True), (64, 8, 8, True)]


def test_settings():
    spec = read(
        CLEAN, "block.ffn.hidden=7", "limits={batch: 2}", "block.norm.eps=1e-6", "block.attention.causal=null"
    )
    layer = spec.layers[0]
    assert (layer.ffn.hidden, spec.limits.batch, layer.norm.eps, layer.attention.causal) == (
        7,
        2,
        1e-6,
        False,
    )
    assert (
        read_spec("spec.yaml", {"block.ffn.ratio": 0.5, "final_norm": True}).spec.layers[0].ffn.hidden == 32
    )


def test_a_setting_leaves_other_uses_of_an_anchor_alone():
    text = CLEAN.replace("ffn: {", "ffn: &ffn {") + "overrides: [{layers: 1, ffn: *ffn}]"
    assert [layer.ffn.hidden for layer in read(text, "overrides.0.ffn.ratio=1").layers] == [128, 64, 128]


@pytest.mark.parametrize(
    "setting", ["width", "widht=8", "widht=null", "block.attention.heads=5", "width.x=1", "a..b=1"]
)
def test_a_bad_setting_is_blamed(setting):
    assert f"--set {setting}" in str(refusal(CLEAN, setting))


@pytest.mark.parametrize(("width", "ratio", "hidden"), [(100, 2.3, 230), (512, 2.75, 1408), (15, 2.5, 37)])
def test_ratio(width, ratio, hidden):
    spec = read(CLEAN, f"width={width}", "block.attention.heads=1", f"block.ffn.ratio={ratio}")
    assert spec.layers[0].ffn.hidden == hidden


def test_the_json_schema_is_current_and_useful():
    schema = json.loads((ROOT / "specs/schema.json").read_text())
    assert schema == json_schema(), "run `make schema`"
    validator = jsonschema.Draft202012Validator(schema)
    for path in [*ROOT.glob("specs/*.yaml"), *ROOT.glob("examples/*.yaml")]:
        validator.validate(yaml.safe_load(path.read_text().replace(" 1e-", " 1.0e-")))
    for seed in range(50):
        validator.validate(random_spec(seed))
    assert not validator.is_valid(random_spec(0) | {"widht": 1})
    assert not validator.is_valid(random_spec(0) | {"width": 0})


def test_null_settings():
    assert read(CLEAN, "block.ffn.hidden=null", "limits=null", "block.attention.bias=null") == read(CLEAN)
    settings = ["block.attention.window=4", "overrides=[{layers: 1, attention: {window: 8}}]"]
    spec = read(CLEAN, *settings, "overrides.0.attention.window=null")
    assert [layer.attention.window for layer in spec.layers] == [4, None, 4]

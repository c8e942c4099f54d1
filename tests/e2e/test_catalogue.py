"""The example specs on every target, and what the catalogue refuses."""

import numpy as np
import pytest
from torch.nn import functional

import blockc
from blockc import InputError
from blockc.spec import read_spec
from tests.stand_ins.process import assert_cuda_provider_runs
from tests.support import (
    DECODER,
    MASK,
    ROOT,
    assert_padding_rule,
    merged,
    needs_rtx,
    saved,
    states,
    torch_encoder,
)

EXAMPLES = [
    path
    for path in sorted(ROOT.glob("specs/*.yaml"))
    if path.stem not in ("classic", "llama-block", "minilm")
]
every_target = pytest.mark.parametrize(
    "target", ["cpu", "onnx", "cuda", pytest.param("tensorrt-rtx", marks=needs_rtx)]
)
LINEAR, WINDOW = {"kind": "linear"}, {"window": 4}
ENCODER = {"layers": 1, "block": {"attention": {"heads": 2}}}
PATCHES = {"size": 4, "image": 8}


def assert_compiles(spec, target, changes):
    has_kernel = spec.stem != "deberta"
    bundle = blockc.compile(spec, target=target, set=changes, require_fused=has_kernel)
    check = bundle.passed_check()
    assert all(measure.passed for measure in (check.sublayers or check.outputs).values())
    if target == "cuda":
        assert_cuda_provider_runs(bundle)
    if target == "tensorrt-rtx":
        assert all((bundle.path / x.plan).stat().st_size > 1000 for x in bundle.manifest.entries.values())


@every_target
@pytest.mark.parametrize("spec", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_in_small(spec, target):
    is_long = read_spec(spec).spec.limits.sequence > 300
    assert_compiles(spec, target, {"layers": 1} | ({"limits.sequence": 300} if is_long else {}))


@pytest.mark.slow
@every_target
@pytest.mark.parametrize("spec", sorted(ROOT.glob("specs/*.yaml")), ids=lambda path: path.stem)
def test_each_example_as_it_stands(spec, target):
    assert_compiles(spec, target, {})


@every_target
def test_no_target_fuses_disentangled_attention_and_each_says_so(target):
    with pytest.raises(InputError, match="has no disentangled attention"):
        blockc.compile(ROOT / "specs/deberta.yaml", target=target, set={"layers": 1}, require_fused=True)


def attention(*parts):
    return {"block": {"attention": {key: value for part in parts for key, value in part.items()}}}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (attention(LINEAR, WINDOW), "combined with `window`: linear attention sums"),
        (attention(LINEAR, {"softcap": 2}), "forms no scores"),
        (attention(LINEAR, {"scale": 2}), "forms no scores"),
        (attention(LINEAR) | {"positions": {"kind": "alibi"}}, "positions.kind: alibi"),
        (attention(LINEAR, {"mask": True}), "combined with `mask`"),
        (attention(LINEAR) | {"training": {"attention_dropout": 0.1}}, "no weights to drop"),
        (attention({"sparse": True, "causal": True}), "later tokens would change earlier"),
        (attention(WINDOW, {"sparse": True}), "window_blocks"),
        (attention({"sparse": True, "mask": True}), "quadratic cost"),
        (attention({"global_tokens": True}), "add a `window`"),
        (attention(WINDOW, {"global_tokens": True, "causal": True}), "sees the whole row"),
        ({"limits": {"global_tokens": 3}}, "no layer has `attention.global_tokens`"),
        ({"limits": {"memory": 3}}, "no layer has `cross_attention`"),
        ({"block": {"ffn": {"experts": {"count": 2, "top_k": 3}}}}, "only 2 experts"),
        ({"block": {"cross_attention": True, "norm": {"placement": "parallel"}}}, "would be a third"),
        (
            {"block": {"cross_attention": {"heads": 5}}},
            "`block.cross_attention.heads`: 5 heads do not divide",
        ),
        ({"encoder": ENCODER}, "nothing reads its result"),
        ({"encoder": merged(ENCODER, attention({"heads": 5}))}, "`encoder.block.attention.heads`: 5 heads"),
        ({"encoder": merged(ENCODER, {"block": {"ffn": {"experts": {"count": 2}}}})}, "follow the routing"),
        ({"encoder": ENCODER | {"tied": True}}, "not two token tables"),
        (merged(DECODER, {"block": {"cross_attention": True}}), "memory from an encoder"),
        (merged(DECODER, attention({"mask": True})), "yet to be generated"),
        (merged(DECODER, {"embeddings": {"start": 1}}), "only after an `encoder`"),
        (DECODER | {"encoder": ENCODER | {"embeddings": {"vocab": 9}}}, "needs a first token"),
        ({"patches": PATCHES | {"size": 3}}, "do not tile"),
        ({"patches": PATCHES}, "always has 5 tokens"),
        ({"patches": PATCHES, "embeddings": {"vocab": 5}}, "an image is the only input"),
        ({"lora": "./adapter"}, "needs the weights that it was trained on"),
        ({"lora": {"adapters": {"a": {}, "b": {}}}}, "only one adapter can be merged"),
        ({"lora": {"adapters": {"a": {}}}, "weights": {"source": "x.pt"}}, "would spoil real weights"),
        ({"training": {"dropout": 1}}, "a number below 1"),
    ],
)
def test_what_does_not_combine_is_refused_with_the_reason(write_spec, changes, words):
    with pytest.raises(InputError, match=words):
        read_spec(write_spec(**changes))


def test_an_override_changes_only_the_keys_that_it_names(write_spec):
    block = {"ffn": {"experts": {"count": 4, "top_k": 3}}, "cross_attention": {"heads": 2}}
    overrides = [{"layers": 1, "ffn": {"experts": {"count": 8}}, "cross_attention": False}]
    first, second = read_spec(write_spec(block=block, overrides=overrides)).spec.layers
    assert (second.ffn.experts.count, second.ffn.experts.top_k) == (8, 3)
    assert (first.cross_attention.heads, second.cross_attention) == (2, None)


def test_an_override_replaces_a_rotary_scaling_whole(write_spec):
    yarn, linear = {"kind": "yarn", "factor": 4, "original": 32}, {"scaling": {"kind": "linear", "factor": 2}}
    spec = write_spec(
        positions={"kind": "rotary", "scaling": yarn}, overrides=[{"layers": 1, "positions": linear}]
    )
    assert read_spec(spec).spec.layers[1].attention.rotary.frequencies[0] == 0.5


def test_deepnorm_scales_the_skip_path(build, options):
    model = torch_encoder(layers=8, norm_first=False)

    def oracle(x):
        for layer in model.layers:
            x = layer.norm1(2 * x + layer.self_attn(x, x, x)[0])  # (2 * 8) ** 0.25
            x = layer.norm2(2 * x + layer.linear2(functional.gelu(layer.linear1(x))))
        return x

    engine = build(
        options, layers=8, block={"norm": {"placement": "deepnorm"}}, weights={"source": saved(model)}
    )
    assert_padding_rule(engine, oracle, states(*MASK.shape, 32))


def test_deepnorms_constants_for_an_encoder_and_its_decoder(write_spec):
    deep = {"norm": {"placement": "deepnorm"}}
    encoder = merged(ENCODER, {"layers": 6, "block": deep})
    spec = read_spec(write_spec(layers=6, block=deep | {"cross_attention": True}, encoder=encoder)).spec
    found = [(stack.layers[0].skip_scale, stack.layers[0].initial_gain) for stack in (spec.encoder, spec)]
    np.testing.assert_allclose(found, [(1.4179, 0.4970), (2.0598, 0.3433)], atol=1e-4)


def test_images_that_are_not_what_the_model_takes(build):
    engine = build(patches=PATCHES, limits={"sequence": None, "batch": 2})
    assert engine.run(pixel_values=states(5, 3, 8, 8))["last_hidden_state"].shape == (5, 5, 32)
    for pixels, words in [
        (np.zeros((1, 3, 8, 8), np.uint8), "scale and normalise"),
        (states(1, 8, 8, 3), r"must be \[batch, 3, 8, 8\]"),
        (np.full((1, 3, 8, 8), np.nan), "not finite"),
    ]:
        with pytest.raises(InputError, match=words):
            engine.run(pixel_values=pixels)

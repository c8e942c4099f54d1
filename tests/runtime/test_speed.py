"""The shortcuts give the same results, and `bench` reports what it should. Nothing here judges a time."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import blockc
from blockc import CheckError, InputError
from blockc.bundle.signature import READ
from blockc.driver.pinned import pinned_spec
from blockc.runtime.packing import Packer
from blockc.tools.timing.limits import Limits
from blockc.tools.timing.work import least_seconds
from tests.support import DECODER, MASK, ROOT, assert_close, cli, imported, on_this_cpu, published, states


@pytest.mark.parametrize("model_type", ["bert", "llama"])
@torch.no_grad()
def test_a_head_alone_matches_transformers(model_type):
    model = published(model_type, "AutoModelForSequenceClassification", intermediate_size=64)
    engine, ids = imported(), np.random.default_rng(0).integers(2, 50, MASK.shape)
    found = engine.run(input_ids=ids, attention_mask=MASK, outputs=["logits"])
    assert list(found) == ["logits"]
    assert not found["logits"][5].any()
    for row in range(5):
        assert_close(found["logits"][row], model(torch.tensor(ids[row, MASK[row] == 1])[None]).logits[0])


@pytest.mark.parametrize("options", [{}, {"target": "tensorrt", "graph_only": True}], ids=["cpu", "tensorrt"])
def test_the_last_layer_is_computed_only_where_it_is_read(write_spec, monkeypatch, options):
    engine = on_this_cpu(blockc.compile(write_spec(head={"kind": "pooling", "pool": "last"}), **options))
    runner, computed = engine.model.runner, []
    run = runner.run
    monkeypatch.setattr(runner, "run", lambda inputs: computed.append(run(inputs)) or computed[-1])
    x = states(4, 16, 32)
    alone, whole = engine.run(hidden_states=x, outputs=["sentence_embedding"]), engine.run(hidden_states=x)
    assert [len(found["last_hidden_state"]) for found in computed] == [4, 64]
    assert_close(alone["sentence_embedding"], whole["last_hidden_state"][:, -1])


def test_the_check_covers_that_shortcut(write_spec, monkeypatch):
    def next_token(self, layout, outputs):
        found = reads(self, layout, outputs)
        return (
            found | {READ: (found[READ] + 1) % len(layout.inputs["sequence.owners"])}
            if len(outputs) == 1
            else found
        )

    reads = Packer._reads
    monkeypatch.setattr(Packer, "_reads", next_token)
    with pytest.raises(CheckError, match="for the head alone"):
        blockc.compile(write_spec(head={"kind": "pooling", "pool": "first"}))


def test_an_unknown_output_is_refused(token_bundle):
    with pytest.raises(InputError, match="did you mean `sentence_embedding`"):
        blockc.load(token_bundle).run(input_ids=[[1]], outputs=["sentence_embeding"])


def test_steps_that_reuse_their_buffers_never_alter_a_result(build):
    cache = build(**DECODER).new_cache(2)
    cache.extend([[1, 2], [3]])
    results = [cache.extend([[token], [token]]) for token in range(4)]
    again = build(**DECODER).run(input_ids=[[1, 2, 0, 1, 2, 3]])["logits"][0, 2:]
    assert_close(np.stack(results)[:, 0], again)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[50]], "ids run from"),
        ([[-1]], "ids run from"),
        ([[True]], "not a list of token ids"),
        ([[1], [1]], "has 2 rows"),
        ([[1]], "cache is full"),
    ],
)
def test_the_short_way_to_a_step_skips_no_check(build, tokens, message):
    cache = build(**DECODER).new_cache(1, 2)
    cache.extend([[1, 2]] if "full" in message else [[1]])
    with pytest.raises(InputError, match=message):
        cache.extend(tokens)


def test_the_least_time_follows_from_the_sizes(write_spec):
    bundle = blockc.compile(write_spec(**DECODER), quantize="int8")
    spec, matrices = pinned_spec(bundle).spec, 2 * (32 * 128 + 64 * 32 + 2 * 32 * 128) + 50 * 32
    slow_memory, slow_products = (
        Limits(fp32_flops=1e15, bf16_flops=1e15, int8_flops=1e15, bytes_per_second=1),
        Limits(fp32_flops=1e15, bf16_flops=1e15, int8_flops=1, bytes_per_second=1e15),
    )
    kind, seconds = least_seconds(spec, bundle, slow_memory, 1, 10, is_step=True)
    assert (kind, seconds) == (
        "memory",
        pytest.approx(1.1 * matrices + 2 * 2 * 32 * 10 * 4 + 4 * 896, rel=0.02),
    )
    assert least_seconds(spec, bundle, slow_products, 3, 10, is_step=True) == (
        "compute",
        pytest.approx(6 * matrices),
    )


def test_the_command(write_spec):
    bundle = blockc.compile(write_spec(**DECODER))
    result = cli(
        "bench", bundle.path, "--seconds", 0.05, "--batch", 2, "--profile", "--json", "out/bench.json"
    )
    assert result.returncode == 0, result.stderr
    timing = json.loads(Path("out/bench.json").read_text())
    first, step = timing["workloads"]
    assert (first["name"], step["speedup"]) == ("first token, after 2 x 47", None)
    assert first["tokens_per_second"] == pytest.approx(47 * first["rows_per_second"])
    assert sorted(step["milliseconds"].values()) == list(step["milliseconds"].values())
    stages = {f"layers.{n}.{part}" for n in (0, 1) for part in ("attention", "ffn")}
    assert {part["scope"] for part in step["profile"]} == {*stages, "embeddings", "head", "padding and other"}
    assert "layers.1.ffn" in result.stdout


@pytest.mark.parametrize("name", ["encoder-decoder", "patches", "longformer"])
def test_other_kinds_of_input(monkeypatch, name):
    from blockc.tools.timing import measuring

    monkeypatch.setattr(
        measuring,
        "measure_limits",
        lambda _: Limits(fp32_flops=1, bf16_flops=1, int8_flops=1, bytes_per_second=1),
    )
    bundle = blockc.compile(
        ROOT / "specs" / f"{name}.yaml", set=[] if name == "patches" else ["limits.sequence=40"]
    )
    assert blockc.bench(bundle, seconds=0.01).workloads[0].speedup > 0


@pytest.mark.parametrize("options", [{"length": 49}, {"batch": 0}, {"batch": 10**9}, {"seconds": 0}])
def test_wrong_options_are_refused(token_bundle, options):
    with pytest.raises(InputError):
        blockc.bench(token_bundle, **options)

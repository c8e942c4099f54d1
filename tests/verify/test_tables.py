"""`validate` covers what random probes do not reach: rare ids, late positions and `position_ids`."""

import numpy as np
import pytest
import torch

import blockc
from tests.support.exports import Saved, bert, call_bert, export, llama, token_inputs


@pytest.fixture(autouse=True)
def _short_probes(monkeypatch):
    """As for a large model."""
    monkeypatch.setattr("blockc.verify.probes._MAX_FLOPS", 1)


@pytest.mark.parametrize(
    ("table", "row"), [("word_embeddings", 101), ("word_embeddings", 29_999), ("position_embeddings", 400)]
)
def test_one_wrong_row_fails(table, row):
    model, spec = bert(vocab_size=30_000, num_hidden_layers=1, max_position_embeddings=512)
    getattr(model.embeddings, table).weight.data[row].normal_(0, 0.2)
    report = blockc.validate(export(model, call_bert, token_inputs()), spec)
    assert not report.passed
    assert report.failure.stage == "embeddings"


def test_a_table_that_is_hidden_from_a_comparison_by_value_is_named_among_the_limits():
    model, spec = bert(vocab_size=30_000, num_hidden_layers=1)
    assert not any(
        "token.weight" in x
        for x in blockc.assert_valid(export(model, call_bert, token_inputs()), spec).limits
    )
    halves = [torch.nn.Parameter(x.clone()) for x in model.embeddings.word_embeddings.weight.chunk(2, 1)]
    model.halves = torch.nn.ParameterList(halves)
    model.embeddings.word_embeddings.forward = lambda ids: torch.cat([x[ids] for x in model.halves], -1)
    report = blockc.assert_valid(export(model, call_bert, token_inputs()), spec)
    assert any("`embeddings.token.weight`" in each for each in report.limits)


def test_rotary_angles_that_go_wrong_late_fail(write_spec):
    spec = write_spec(layers=1, positions={"kind": "rotary"}, limits={"sequence": 900}, weights={"seed": 0})
    path = blockc.compile(spec, target="onnx").path / "model.onnx"
    assert blockc.assert_valid(path, spec).longest < 800
    graph = Saved(path)
    graph.change(graph.node("layers.0", "RotaryEmbedding"), 1, lambda x: np.concatenate([x[:800], x[:100]]))
    assert not blockc.validate(graph.save("late.onnx"), spec).passed


@pytest.mark.parametrize("heeds_them", [True, False])
def test_a_graph_must_heed_its_position_ids(heeds_them):
    def call(model, ids, mask, given):
        columns = torch.arange(ids.shape[1])
        visible = (columns[:, None] >= columns)[None, None] & (mask[:, None, None] == 1)
        positions = given if heeds_them else columns + 0 * given
        return model(ids, torch.where(visible, 0.0, -1e9), positions, use_cache=False).logits

    (model, spec), inputs = llama(), token_inputs()
    del inputs["token_type_ids"]
    graph = export(model, call, inputs | {"position_ids": torch.arange(7).repeat(2, 1)}, ["logits"])
    assert blockc.validate(graph, spec).passed == heeds_them

"""`inspect` on graphs that blockc did not write."""

from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx_ir
import pytest
import torch
from onnxruntime.transformers.optimizer import optimize_model

import blockc
from blockc import InputError
from tests.support import ROOT, cli, states
from tests.support.exports import Saved, bert, call_bert, export, export_with_cache, llama, token_inputs

HOSTILE = "<script>x</script><img src=x>{{ 7*7 }}\x1b[2J\"'&amp;"
LAYERS = [f"layers.{n}.{part}" for n in range(3) for part in ("attention", "ffn")]
STAGES = ["embeddings", *LAYERS, "last_hidden_state"]


class Page(HTMLParser):
    """The page's tags and text, and each table's rows by their first cell."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self._tables, self._cells = set(), "", {}, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "table":
            self._rows = self._tables[dict(attributes)["id"]] = []
        elif tag == "tr":
            self._rows.append((dict(attributes).get("class"), []))
        elif tag == "td":
            self._cells = self._rows[-1][1]
            self._cells.append("")

    def handle_endtag(self, tag):
        self._cells = None if tag == "table" else self._cells

    def handle_data(self, data):
        self.text += data
        if self._cells:
            self._cells[-1] += data

    def rows(self, table, style=None):
        rows = (cells for own, cells in self._tables[table] if cells and style in (None, own))
        return {cells[0]: [cell.strip() for cell in cells[1:]] for cells in rows}


@pytest.fixture
def theirs():
    model, spec = bert()
    return export(model, call_bert, token_inputs()), spec, model


def test_the_page_describes_their_graph_and_not_blockcs(theirs):
    path, spec, _ = theirs
    found = blockc.inspect(path, spec=spec)
    page = Page(found.html())
    assert found.run.report == blockc.validate(path, spec)
    assert list(page.rows("errors")) == list(page.rows("ranges")) == STAGES
    assert not page.rows("errors", "over")
    assert page.rows("errors")["layers.1.ffn"][-1].startswith("/model/encoder/layer.1/output/LayerNorm")
    assert page.rows("findings")["unfused-attention"][1] == found.findings[0].remedy
    operators, fusion = page.rows("became")["layers.0-2.attention"]
    assert "6 MatMul" in operators
    assert "attention: not fused" in fusion
    assert "Erf" in page.rows("became")["layers.0-2.ffn"][0]
    assert not page.tags & {"svg", "details"}
    assert "FLOPs" not in page.text


def test_what_the_optimiser_fused(theirs):
    optimize_model(str(theirs[0]), "bert", 4, 32, opt_level=0).save_model_to_file("fused.onnx")
    found = blockc.inspect("fused.onnx", spec=theirs[1])
    became = {each.scope: each.decisions for each in found.run.became}
    assert became["embeddings"] == ("embeddings+norm: fused as EmbedLayerNormalization",)
    assert became["layers.0-2.attention"] == (
        "attention: fused as Attention",
        "add+norm: fused as SkipLayerNormalization",
    )
    assert "bias+activation: fused as BiasGelu" in found.summary()
    assert [each.stage for each in found.run.ranges] == STAGES
    assert not found.findings


def test_a_planted_fault_is_marked_and_the_later_stages_are_still_judged(theirs):
    graph = Saved(theirs[0])
    graph.become(erf := graph.node("layer.1", "Erf"), "Tanh", erf.input[0])
    result = cli("inspect", graph.save(), "--spec", theirs[1], "--html", "page.html")
    assert result.returncode == 0, result.stderr
    page = Page(Path("page.html").read_text(encoding="utf-8"))
    assert list(page.rows("errors")) == STAGES
    assert list(page.rows("errors", "over")) == ["layers.1.ffn"]
    assert "Tanh" in page.rows("became")["layers.1.ffn"][0]
    assert "the first stage that is wrong is `layers.1.ffn`" in page.text
    assert [x.split()[0] for x in result.stdout.splitlines() if x.endswith("FAILED")] == ["layers.1.ffn"]
    assert not Path("build").exists()


def test_faults_in_a_row_leave_the_rest_unlocated(theirs):
    found = blockc.inspect(theirs[0], spec=theirs[1], set="block.norm.eps=0.1")
    assert found.run.unlocated == STAGES[1:]
    page = Page(found.html())
    assert list(page.rows("errors")) == ["embeddings"]
    assert "3 Softmax" in page.rows("became")["not located"][0]
    assert list(page.rows("ranges")) == ["embeddings", "not located"]


@torch.no_grad()
def test_ranges_are_the_graphs_own_on_the_given_inputs(theirs):
    _, spec, model = theirs
    attention = model.encoder.layer[1].attention
    # The graph computes the same as the checkpoint, through far larger values.
    attention.self.value.weight *= 2**17
    attention.self.value.bias *= 2**17
    attention.output.dense.weight /= 2**17
    path = export(model, call_bert, token_inputs())
    ids = np.random.default_rng(0).integers(2, 50, (3, 9))
    np.savez("own.npz", input_ids=ids)
    results = []
    attention.self.value.register_forward_hook(lambda _, __, result: results.append(result))
    states = model(torch.tensor(ids), output_hidden_states=True).hidden_states
    found = blockc.inspect(path, spec=spec, inputs="own.npz")
    ranges = {each.stage: each for each in found.run.ranges}
    assert ranges["layers.0.ffn"].stream == pytest.approx(float(states[1].abs().max()), rel=1e-4)
    assert ranges["layers.1.attention"].peak == pytest.approx(float(results[0].abs().max()), rel=0.1)
    assert "/layer.1/attention/self/value" in ranges["layers.1.attention"].where
    assert list(Page(found.html()).rows("ranges", "over")) == ["layers.1.attention"]


def test_a_stage_that_no_value_comes_near_gets_no_range_of_another(theirs):
    graph = Saved(theirs[0])
    graph.change(graph.node("layer.1/intermediate", "MatMul"), 1, lambda weight: weight * 1e5)
    run = blockc.inspect(graph.save(), spec=theirs[1]).run
    assert not run.errors["in fp32"]["layers.1.ffn"].passed
    assert [each.stage for each in run.ranges] == [*STAGES[:4], "not located"]
    assert run.ranges[-1].peak > 65504
    assert "/layer.1/" in run.ranges[-1].where


def test_half_precision_has_a_table_for_each_run():
    model, spec = bert()
    found = blockc.inspect(export(model.half(), call_bert, token_inputs()), spec=spec)
    page = Page(found.html())
    widened, real = (float(page.rows(table)["layers.2.ffn"][0]) for table in ("errors", "errors-2"))
    assert widened < 1e-5 < real


def test_a_decoder_with_a_cache_whose_mask_is_no_activation():
    model, spec = llama()
    run = blockc.inspect(export_with_cache(model), spec=spec).run
    assert run.report.passed
    assert list(run.errors) == ["in fp32"]
    assert [each.stage for each in run.ranges] == ["embeddings", *LAYERS, "final_norm", "logits"]
    assert max(each.peak for each in run.ranges) < 1000
    assert any("norm: not fused" in line for each in run.became for line in each.decisions)


def test_other_names_no_mask_and_a_fixed_shape(theirs):
    _, spec, model = theirs
    inputs = {"ids": token_inputs()["input_ids"]}
    path = export(model, lambda m, x: (y := m(x)[0], y.sum(1)), inputs, ["y", "sum"], dynamic_axes=None)
    found = blockc.inspect(path, spec=spec, map={"y": "last_hidden_state", "sum": "ignore"})
    assert {each.kind for each in found.findings} == {"unfused-attention", "baked-shapes", "no-mask"}
    assert found.run.values["layers.2.ffn"] == "y"
    assert Page(found.html()).rows("became")["not located"][0] == "ReduceSum"


def test_a_graph_that_never_runs_still_gets_its_page(theirs):
    graph = Saved(theirs[0])
    graph.change(graph.node("word_embeddings", "Gather"), 0, lambda table: table[:0])
    page = Page(blockc.inspect(graph.save(), spec=theirs[1]).html())
    assert "FAILED" in page.text
    assert "ran on none of the inputs" in page.text


def test_names_stay_text(theirs):
    model = onnx_ir.load(theirs[0])
    model.producer_name = HOSTILE
    for number, node in enumerate(model.graph):
        node.name = f"{HOSTILE}{number}"
        node.outputs[0].name = node.outputs[0].name if node.outputs[0].is_graph_output() else node.name
    onnx_ir.save(model, "<b>.onnx")
    found = blockc.inspect("<b>.onnx", spec=theirs[1], set="block.ffn.activation=relu")
    html = found.html()
    page = Page(html)
    shown = HOSTILE.replace("\x1b", "\\x1b")
    assert not page.tags & {"script", "img", "b"}
    for table in ("findings", "errors", "ranges", "file"):
        assert any(shown in cell for row in page.rows(table).values() for cell in row), table
    assert f"at the graph's `{shown}" in page.text
    assert "\x1b" not in html + found.summary()


def test_what_makes_no_sense_for_a_graph_is_refused(theirs):
    path, spec, _ = theirs
    found = blockc.inspect(path, spec=spec)
    for call, remedy in [
        (found.ir, "remove --ir"),
        (found.kernels, "remove --kernels"),
        (found.svg, "remove --svg"),
        (lambda: found.html(1), "remove --layer"),
        (blockc.inspect(path).html, "give --spec"),
        (lambda: blockc.inspect(path, weights="model"), "give --spec"),
        (lambda: blockc.inspect(path, map={"a": "b"}), "give --spec"),
        (lambda: blockc.inspect(spec, inputs="own.npz"), "pass the inputs to `html`"),
        (lambda: blockc.inspect(path, spec=spec, length=4), "remove --length"),
        (lambda: blockc.inspect(path, spec=spec, dtype="fp16"), "remove --dtype"),
        (lambda: blockc.inspect(spec, spec=spec), "remove --spec"),
        (lambda: blockc.inspect("model", spec=spec), "remove --spec"),
    ]:
        with pytest.raises(InputError, match=remedy):
            call()
    result = cli("inspect", path, "--spec", spec, "--html", "page.html", "--svg", "layer.svg")
    assert (result.returncode, Path("page.html").exists()) == (2, False)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("experts", {"target": "onnx"}),
        ("encoder-decoder", {"target": "cpu"}),
        ("patches", {"fuse": False}),
        ("sliding-window", {"target": "cuda", "dtype": "fp16"}),
    ],
)
def test_every_stage_is_located_across_the_catalogue(name, options):
    spec = ROOT / "specs" / f"{name}.yaml"
    settings = ["weights.seed=0", "layers=2", *([] if name == "patches" else ["limits.sequence=24"])]
    bundle = blockc.compile(spec, set=settings, **options)
    if name == "sliding-window":  # its probes' outliers in the stream exceed every inner value
        width = bundle.manifest.signature.inputs["hidden_states"].shape[-1]
        np.savez("own.npz", hidden_states=states(2, 9, width))
    inputs = list(Path().glob("own.npz"))
    run = blockc.inspect(bundle.path / "model.onnx", spec=spec, set=settings, inputs=inputs).run
    assert run.report.passed
    assert not run.unlocated
    assert all(0 < each.peak < 65504 for each in run.ranges)
    assert any(each.peak > each.stream for each in run.ranges if each.stream)

"""What `validate` reports beside its verdict, the formats, and bad input."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnx_ir
import pytest
import torch
import transformers
from markdown_it import MarkdownIt
from safetensors.numpy import save_file

import blockc
from blockc import InputError, MachineError
from blockc.backends.tensorrt.support import ALSO_IN_RTX, NOT_IN_TENSORRT
from blockc.verify.reports.formats import as_junit, as_markdown
from tests.support import DECODER, ROOT, TOKENS, cli, published
from tests.support.exports import Saved, bert, call_bert, call_decoder, export, llama, token_inputs

HOSTILE = "<script>x</script>]]>|`` \x1b[2J\n# [a](http://b) @c &amp;"


@pytest.fixture
def graph(write_spec):
    """A bare graph with external data, and its spec."""
    spec = write_spec(**TOKENS, weights={"seed": 0})
    bundle = blockc.compile(spec, target="onnx")
    Path("graph").mkdir()
    for name in ("model.onnx", "model.onnx.data"):
        shutil.copy(bundle.path / name, "graph")
    return Path("graph/model.onnx"), spec


def kinds(path, target=None):
    return {finding.kind: finding for finding in blockc.inspect(path, target=target).findings}


def test_losing_fusion_can_fail_a_build(write_spec):
    spec = write_spec(block={"ffn": {"experts": {"count": 4, "top_k": 2}}})
    assert not blockc.assert_valid(blockc.compile(spec), fail_on="all").findings
    plain = blockc.compile(spec, fuse=False)
    assert blockc.assert_valid(plain).findings[0].message.startswith("2 of 2 attentions")
    report = blockc.validate(plain, fail_on="unfused-attention, baked-shapes")
    assert (report.passed, report.failure) == (False, None)


def test_a_tied_table_that_is_stored_twice_is_found(write_spec):
    model, _ = llama(tie_word_embeddings=True, vocab_size=200)
    path = export(
        model, call_decoder, {name: token_inputs()[name] for name in ("input_ids", "attention_mask")}
    )
    assert kinds(path)["duplicate-weights"].message.startswith("0.03 MB")
    tied = write_spec(
        **DECODER | {"embeddings": {"vocab": 200}, "head": {"kind": "language_model", "tied": True}}
    )
    assert not blockc.validate(blockc.compile(tied)).findings


def test_a_constant_reshape_and_an_unused_input_are_found(graph):
    edited = Saved(graph[0])
    edited.change(edited.node("layers.0.attention", "Reshape"), 1, lambda _: [57, 32])
    edited.graph.input.append(onnx.helper.make_tensor_value_info("spare", 7, ["batch"]))
    assert kinds(edited.save("edited.onnx")).keys() == {"baked-shapes", "unused-inputs"}


def test_findings_go_by_the_target(write_spec):
    path = blockc.compile(write_spec(block={"ffn": {"activation": "relu"}})).path / "model.onnx"
    assert not kinds(path, "cpu")
    assert "`FusedGemm` has no CUDA kernel" in kinds(path, "cuda")["unsupported-operators"].message
    assert "ignores `nonpad_kv_seqlen`" in kinds(path, "tensorrt")["ignored-operators"].message
    assert "`NonZero`" in str(blockc.inspect(path, target="tensorrt-rtx"))
    with pytest.raises(InputError, match="only for a named target"):
        blockc.validate(path, "spec0.yaml", fail_on="ignored-operators")


def test_the_table_agrees_with_tensorrt_rtxs_parser():
    from blockc.backends.tensorrt.library import library

    rtx = library("tensorrt-rtx")
    builder = rtx.trt.Builder(rtx.logger)
    network = builder.create_network(0)
    parser = rtx.trt.OnnxParser(network, rtx.logger)
    assert not list(filter(parser.supports_operator, NOT_IN_TENSORRT))
    assert all(map(parser.supports_operator, ALSO_IN_RTX))


def test_sensitivity_shows_what_half_precision_hides():
    model, spec = bert()
    report = blockc.assert_valid(export(model.half(), call_bert, token_inputs()), spec, sensitivity=True)
    caught = {each.fault: each.caught_in for each in report.sensitivity}
    assert caught["gelu_tanh for gelu"] == ("fp32",)
    assert caught["a dropped mask"] == caught["a dropped bias"] == ("fp32", "fp16")


def test_sensitivity_admits_what_the_probes_cannot_reach():
    model, spec = bert()
    path = export(model, lambda m, ids: m(input_ids=ids)[0], {"input_ids": token_inputs()["input_ids"]})
    report = blockc.assert_valid(path, spec, sensitivity=True)
    assert {each.fault for each in report.sensitivity if not each.caught_in} == {
        "a dropped mask",
        "one padded token taken for real",
    }


@pytest.mark.parametrize("name", ["experts", "encoder-decoder", "patches", "lora", "masked"])
def test_sensitivity_works_across_the_catalogue(name):
    small = {"patches": [], "masked": ["width=32", "layers=2", "limits.sequence=24"]}.get(
        name, ["limits.sequence=24"]
    )
    bundle = blockc.compile(ROOT / "specs" / f"{name}.yaml", set=small)
    planted = blockc.assert_valid(bundle, sensitivity=True).sensitivity
    assert len(planted) > 5
    assert all(each.caught_in for each in planted if not each.fault.startswith("eps"))


class TestOwnInputs:
    IDS = np.random.default_rng(0).integers(2, 50, (40, 9))

    def classifier(self):
        model = published("bert", "AutoModelForSequenceClassification", intermediate_size=64, num_labels=4)
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
        transformers.BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained("model")
        return model, blockc.import_model("model", "classifier.yaml")

    def export(self, model):
        return export(
            model, lambda m, *x: m(*x).logits, token_inputs(), ["logits"], axes={"logits": {0: "batch"}}
        )

    @torch.no_grad()
    def test_effects_are_what_transformers_shows(self):
        model, spec = self.classifier()
        right = model(torch.tensor(self.IDS)).logits
        model.classifier.bias -= right.mean(0)
        wrong = model(torch.tensor(self.IDS)).logits
        save_file({"input_ids": self.IDS}, "own.safetensors")
        (effect,) = blockc.validate(self.export(model), spec, inputs="own.safetensors").effects
        assert effect.largest_change == pytest.approx(float((wrong - right).abs().max()), rel=1e-4)
        assert effect.flips == (wrong.argmax(1) != right.argmax(1)).sum() > 0
        shared = [
            len({*a.tolist()} & {*b.tolist()})
            for a, b in zip(right.topk(2)[1], wrong.topk(2)[1], strict=True)
        ]
        assert (effect.top_k, effect.agreement) == (2, pytest.approx(np.mean(shared) / 2))

    @pytest.mark.parametrize("text", ["a b\nc\td e\n", "\ufeffa b\r\n\r\nc\td e"])
    def test_text_and_pairs(self, text):
        model, spec = self.classifier()
        Path("own.txt").write_bytes(text.encode())
        (effect,) = blockc.assert_valid(self.export(model), spec, inputs="own.txt").effects
        assert (effect.count, effect.flips, effect.agreement) == (2, 0, 1)

    def test_a_wide_vocabulary_and_embeddings(self, write_spec):
        np.savez("own.npz", input_ids=self.IDS)
        decoder = blockc.compile(write_spec(**DECODER | {"embeddings": {"vocab": 3000}}))
        for bundle, count in ((decoder, 360), (blockc.compile(write_spec(**TOKENS)), 40)):
            (effect,) = blockc.assert_valid(bundle, inputs="own.npz").effects
            assert (effect.count, effect.top_k, effect.agreement, effect.flips) == (count, 5, 1, 0)
            assert 0 < effect.largest_change < 1e-4

    def test_they_catch_what_no_probe_reaches(self):
        model, spec = bert(vocab_size=30000)

        def call(model, ids, *others):
            return call_bert(model, ids + (ids == 12345).long(), *others)

        path = export(model, call, token_inputs())
        blockc.assert_valid(path, spec)
        np.savez("own.npz", input_ids=[[5, 12345, 7]])
        assert blockc.validate(path, spec, inputs="own.npz").failure.stage == "embeddings"

    @pytest.mark.parametrize(
        ("name", "content", "message"),
        [
            ("a.npz", {"ids": [[1]]}, "no input `ids`"),
            ("a.npz", {"input_ids": [[99]]}, "ids run from 0 to 49"),
            ("a.npz", {"input_ids": [[1]], "attention_mask": [[0]]}, "holds 0 real tokens"),
            ("a.npz", {"input_ids": np.ones((2000, 40), int)}, "80,000 real tokens"),
            ("a.npz", {"input_ids": [[1]], "sentence_embedding": [[1.0]]}, "goes to --against"),
            ("a.npz", b"junk", "as an .npz file"),
            ("a.safetensors", b"junk", "as safetensors"),
            ("a.txt", "hi".encode("utf-16"), "not UTF-8"),
            ("a.txt", b"hi", "has no tokenizer"),
            ("a.csv", b"hi", "cannot tell what"),
        ],
    )
    def test_bad_ones_are_refused(self, token_bundle, name, content, message):
        np.savez(name, **content) if isinstance(content, dict) else Path(name).write_bytes(content)
        with pytest.raises(InputError, match=message):
            blockc.validate(token_bundle, inputs=name)


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = str(location) if entry.key == "location" else entry.value
    onnx.save(model, path)


def outside(how):
    def damage(path):
        target = path.with_name("model.onnx.data").rename("outside.data").resolve()
        path.with_name("link").symlink_to(target)
        relocate(path, {"parent": "../outside.data", "absolute": target, "link": "link"}[how])

    return damage


def edited(change):
    def damage(path):
        graph = Saved(path)
        change(graph)
        graph.save()

    return damage


DAMAGE = {
    "cut short": (lambda path: os.truncate(path, 3000), "damaged or is not an ONNX graph"),
    "empty": (lambda path: path.write_bytes(b""), "damaged or is not an ONNX graph"),
    "text": (lambda path: path.write_text("width: 32"), "damaged or is not an ONNX graph"),
    "LFS": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
    "no data": (
        lambda path: path.with_name("model.onnx.data").unlink(),
        "`model.onnx.data`, which is missing",
    ),
    "short data": (lambda path: os.truncate(path.with_name("model.onnx.data"), 9000), "is cut short"),
    **{how: (outside(how), "outside the graph's folder") for how in ("parent", "absolute", "link")},
    "short tensor": (edited(lambda g: g.graph.initializer[-1].dims.append(3)), "does not fit its shape"),
    "dangling input": (edited(lambda g: g.graph.node[-1].input.__setitem__(0, "nothing")), "nothing"),
    "unknown operator": (edited(lambda g: setattr(g.graph.node[-1], "op_type", "Foo")), "Foo"),
    "cycle": (edited(lambda g: g.graph.node[0].input.__setitem__(0, "last_hidden_state")), "cycle"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_graph_is_bad_input(graph, kind):
    damage, message = DAMAGE[kind]
    damage(graph[0])
    with pytest.raises(InputError, match=message):
        blockc.validate(*graph)


def test_flipped_bytes_never_crash(graph):
    content, random = graph[0].read_bytes(), np.random.default_rng(0)
    verdicts = set()
    for _ in range(25):
        damaged = bytearray(content)
        damaged[random.integers(len(content))] ^= 1 << random.integers(8)
        graph[0].write_bytes(damaged)
        try:
            verdicts.add(blockc.validate(*graph).passed)
        except blockc.BlockcError as error:
            verdicts.add(type(error))
    assert InputError in verdicts


def test_links_into_one_folder_are_read_as_the_hub_cache_makes_them(graph):
    Path("blobs").mkdir()
    for number, path in enumerate(sorted(graph[0].parent.iterdir())):
        path.symlink_to(path.rename(f"blobs/{number}").resolve())
    blockc.assert_valid(*graph)


def test_a_spec_without_weights_or_no_spec_is_refused(graph):
    with pytest.raises(InputError, match="names no weights"):
        blockc.validate(*graph, set="weights=null")
    with pytest.raises(InputError, match="no spec to compare"):
        blockc.validate(graph[0])


def test_a_newer_opset_is_this_machines_lack(graph):
    edited(lambda g: setattr(g.model.opset_import[0], "version", 99))(graph[0])
    with pytest.raises(MachineError):
        blockc.validate(*graph)


def test_the_command_its_status_and_its_files(graph, monkeypatch):
    path, spec = graph
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    Path("summary.md").write_text("earlier\n")
    files = "--json", "out/r.json", "--junit", "out/r.xml", "--markdown", "summary.md"
    for extra, status, counts in (
        ([], 0, "00"),
        (["--set", "block.ffn.activation=relu"], 1, "[1-9].*0"),
        (["--set", "width=x"], 2, "01"),
    ):
        result = cli("validate", path, "--spec", spec, *files, *extra)
        assert (result.returncode, "Traceback" in result.stderr) == (status, False)
        assert json.loads(Path("out/r.json").read_text())["passed"] is (status == 0)
        suite = ElementTree.parse("out/r.xml").find("testsuite")
        assert re.fullmatch(counts, suite.get("failures") + suite.get("errors"))
    assert re.findall("earlier|Passed|Failed|could not", Path("summary.md").read_text()) == [
        "earlier",
        "Passed",
        "Failed",
        "could not",
    ]
    assert cli("validate", path, "--spec", spec, "--json", spec).returncode == 2
    assert "width" in spec.read_text()


def test_names_stay_text(write_spec):
    spec = write_spec(weights={"seed": 0})
    model = onnx_ir.load(blockc.compile(spec, fuse=False).path / "model.onnx")
    for number, node in enumerate(model.graph):
        node.name = f"{HOSTILE}{number}"
        node.outputs[0].name = node.outputs[0].name if node.outputs[0].is_graph_output() else node.name
    onnx_ir.save(model, "a|<b>.onnx", external_data="data")
    report = blockc.validate("a|<b>.onnx", spec, set="block.ffn.activation=relu", fail_on="all")
    assert report.failure.value.startswith(HOSTILE)
    assert "\x1b" not in str(report)
    assert "\n# " not in str(report)
    assert "<script>x" in ElementTree.fromstring(as_junit(report).encode()).find(".//failure").text
    page = MarkdownIt("commonmark", {"html": True}).enable("table").render(as_markdown(report))
    assert set(re.findall(r"<(\w+)", page)) == {
        "h3",
        "code",
        "pre",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "strong",
        "ul",
        "li",
    }
    assert page.count("&lt;script&gt;") == 3
    with pytest.raises(AssertionError, match=r"layers\.0\.ffn"):
        blockc.assert_valid("a|<b>.onnx", spec, set="block.ffn.activation=relu")


@pytest.mark.tools
def test_the_example_workflow_passes_actionlint():
    assert shutil.which("actionlint"), "install actionlint; .ci/run shows one way"
    result = subprocess.run(
        ["actionlint", ROOT / "examples" / "validate.yml"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout

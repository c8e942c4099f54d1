"""`blockc import`: what it refuses, families of one's own, and the hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file, save_file

import blockc
from blockc import InputError, MachineError
from blockc.spec import read_spec
from tests.support import assert_close, cli, edit_json, imported, published

COMMIT = "c0ffee" * 6 + "abcd"


@pytest.fixture
def llama():
    return published("llama", intermediate_size=40, tie_word_embeddings=True, eos_token_id=2)


def refusal(source="model", **options):
    with pytest.raises(InputError) as caught:
        blockc.import_model(source, "refused.yaml", **options)
    assert not Path("refused.yaml").exists()
    return str(caught.value)


def test_the_spec_is_short_and_its_source_is_relative_to_it(llama):
    *lines, proof = blockc.import_model("model", "specs/tiny.yaml").read_text().splitlines()
    assert proof.startswith("proof: {layers: 3, tokens: 64, head: true, digest: ")
    assert lines == [
        "# model, a `llama` model.",
        "# It has no tokenizer.json, so the engine takes ids only.",
        "width: 32",
        "layers: 3",
        "embeddings: {vocab: 50}",
        "positions: {kind: rotary, base: 10000}",
        "block:",
        "  norm: {kind: rms, placement: pre, eps: 1e-6}",
        "  attention: {heads: 4, causal: true, bias: false}",
        "  ffn: {activation: swiglu, hidden: 40, bias: false}",
        "final_norm: true",
        "head: {kind: language_model, tied: true, stop: [2]}",
        "limits: {sequence: 64}",
        "weights: {source: ../model, layout: llama}",
    ]


def test_layers_that_differ_become_slices():
    published(
        "modernbert", "AutoModel", intermediate_size=8, num_hidden_layers=12, cls_token_id=2, sep_token_id=3
    )
    text = blockc.import_model("model").read_text()
    assert "heads: 4, causal: false, window: 65" in text
    assert '{layers: "3::3", attention: {window: null}, positions: {base: 160000}}' in text


def test_an_edited_spec_is_not_overwritten(llama):
    path = blockc.import_model("model")
    blockc.import_model("model")
    path.write_text("# mine")
    with pytest.raises(InputError, match="--force"):
        blockc.import_model("model")
    assert path.read_text() == "# mine"
    assert "width" in blockc.import_model("model", force=True).read_text()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "falcon"}, "no family for the `model_type` `falcon`"),
        ({"hidden_act": "xielu"}, "the activation `xielu`"),
        ({"is_causal": False}, "`is_causal: false` in config.json is not modelled"),
        ({"rope_interleaved": True}, "`rope_interleaved: true`"),
        ({"sliding_window": 8}, "`sliding_window: 8` in config.json is unknown"),
        ({"quantization_config": {"bits": 4}}, "`quantization_config"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "`auto_map"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "no `question_answering` head"),
        ({"num_hidden_layers": 10**9}, "1000000000 layers"),
        ({"num_attention_heads": 3, "head_dim": None}, "3 heads do not divide"),
        ({"num_hidden_layers": 2}, "does not use:\n       model.layers.2"),
        (
            {"tie_word_embeddings": False},
            "missing from the checkpoint (layout: llama):\n       lm_head.weight",
        ),
        ({"architectures": 5}, "unexpected form"),
        ({"rope_parameters": "yarn"}, "this expression fails"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(llama, changes, words):
    edit_json("model/config.json", **changes)
    assert words in refusal()


@pytest.mark.parametrize(
    "changes",
    [{"position_embedding_type": "relative_key"}, {"is_decoder": True}, {"pruned_heads": {"0": [1]}}],
)
def test_other_mathematics_behind_berts_names(changes):
    published("bert", "AutoModel", intermediate_size=8)
    edit_json("model/config.json", **changes)
    assert f"`{next(iter(changes))}: " in refusal()


def test_a_setting_can_be_declared_harmless(llama):
    edit_json("model/config.json", trained_by="us")
    assert "--ignore trained_by" in refusal()
    assert "no effect: trained_by" in blockc.import_model("model", ignore=["trained_by"]).read_text()
    edit_json("model/config.json", is_decoder=True)
    with pytest.raises(InputError, match=r"`is_decoder: true` in config\.json is not modelled"):
        blockc.import_model("model", ignore=["trained_by", "is_decoder"])


@pytest.mark.parametrize("kind", ["AutoModelForQuestionAnswering", "AutoModelForSequenceClassification"])
@pytest.mark.parametrize(
    ("head", "output"), [("none", "last_hidden_state"), ("pooling", "sentence_embedding")]
)
def test_another_head_than_the_checkpoints(kind, head, output):
    model, ids = published("bert", kind, intermediate_size=8), torch.tensor([[5, 6, 7]])
    found = blockc.load(blockc.compile(blockc.import_model("model", head=head))).run(input_ids=ids)
    assert list(found)[-1] == output
    assert_close(found["last_hidden_state"], model.bert(ids)[0].detach())


def test_a_tied_matrix_that_is_stored_twice(llama):
    tensors = {name: tensor.clone() for name, tensor in load_file("model/model.safetensors").items()}
    table = tensors["model.embed_tokens.weight"]
    save_file(tensors | {"lm_head.weight": table.clone()}, "model/model.safetensors")
    assert imported().bundle.manifest.parameters == llama.num_parameters()
    save_file(tensors | {"lm_head.weight": table + 1}, "model/model.safetensors")
    assert "two different matrices" in refusal()


def test_damaged_folders_each_get_their_message(llama):
    llama.save_pretrained("sharded", max_shard_size="20KB")
    first, second, *_ = sorted(Path("sharded").glob("*.safetensors"))
    first.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f"{first} is a Git LFS pointer" in refusal("sharded")
    second.unlink()
    assert f"shards that are missing: {second.name}" in refusal("sharded")
    Path("model/config.json").write_text("{,}")
    assert "config.json is not a JSON object" in refusal()


def test_a_config_with_a_byte_order_mark(llama):
    Path("model/config.json").write_text(Path("model/config.json").read_text(), encoding="utf-8-sig")
    assert read_spec(blockc.import_model("model")).spec.width == 32


def test_labels_stay_text():
    labels = ["no", "null", "a: b # c", "two\nlines", "1e3", "{x}", "😀", "~", "???", ""]
    published(
        "bert", "AutoModelForTokenClassification", intermediate_size=8, id2label=dict(enumerate(labels))
    )
    assert imported().labels == tuple(labels)


GEMMA = """
model_type: gemma
extends: llama
config: {head_dim: 256, hidden_act: gelu_pytorch_tanh, tie_word_embeddings: true}
spec:
  embeddings: {scale: = hidden_size ** 0.5}
layout:
  map:
    layers.{i}.attention.norm: {name: "layers.{i}.input_layernorm", plus: 1}
    layers.{i}.ffn.norm: {name: "layers.{i}.post_attention_layernorm", plus: 1}
    final_norm: {name: norm, plus: 1}
"""


def test_a_family_of_ones_own():
    model = published("gemma", intermediate_size=40, head_dim=8, num_key_value_heads=1)
    Path("gemma.yaml").write_text(GEMMA)
    spec, ids = (
        blockc.import_model("model", "specs/mine.yaml", family="gemma.yaml"),
        torch.tensor([[4, 9, 2, 30]]),
    )
    bundle = blockc.compile(spec)
    assert_close(blockc.load(bundle).run(input_ids=ids)["logits"], model(ids).logits.detach())
    assert blockc.validate(bundle).passed


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("spec: {width: = hiden_size}", "'hiden_size' is undefined"),
        ("spec: {width: = 1 +}", "own.yaml:3"),
        ("spec: {width: = plain.__class__}", "unsafe"),
        ("spec: {width: = 9 ** (9 ** 9)}", "too large"),
        ("spec: {width: = 9 ** 9 ** 9}", "own.yaml"),
        ("spek: {}", "did you mean `spec`"),
        ("spec: {block: {ffn: {size: 3}}}", "unknown key `block.ffn.size`"),
    ],
)
def test_faults_in_a_family_file(llama, text, words):
    Path("own.yaml").write_text(f"model_type: llama\nextends: llama\n{text}")
    assert words in refusal(family="own.yaml")


def test_the_commands_follow_each_other(llama):
    assert "Next, run: blockc compile out.yaml" in cli("import", "model", "-o", "out.yaml").stdout
    assert "decoded on a cache" in cli("compile", "out.yaml").stdout


REFUSALS = {
    "gated": (401, "GatedRepo"),
    "absent": (401, "RepoNotFound"),
    "down": (400, ""),
    "busy": (429, ""),
}


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `model` as `us/model`, with the hub's headers."""

    def do_HEAD(self):
        _, _, name, _, revision, file = [*self.path.split("/", 5), "", "", ""][:6]
        path = Path("model", file)
        status, code = REFUSALS.get(name, (200, ""))
        if status == 200 and revision not in ("main", COMMIT):
            status, code = 404, "RevisionNotFound"
        elif status == 200 and not path.is_file():
            status, code = 404, "EntryNotFound"
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        for header in {
            "X-Error-Code": code,
            "X-Repo-Commit": COMMIT,
            "ETag": f'"{hashlib.sha256(body).hexdigest()}"',
            "Content-Length": len(body),
        }.items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        if not self.path.startswith("/api/"):
            body = self.do_HEAD()
            self.wfile.write(body[:-5] if "/dropped/" in self.path else body)
            return
        files = [
            {"type": "file", "path": x.name, "size": x.stat().st_size, "oid": "0" * 40}
            for x in Path("model").iterdir()
        ]
        about = {"id": "us/model", "sha": COMMIT, "siblings": [{"rfilename": each["path"]} for each in files]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(files if "/tree/" in self.path else about).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama, monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield
    server.shutdown()
    server.server_close()


def test_import_pins_the_commit_and_the_spec_then_compiles_offline(hub, monkeypatch):
    spec = blockc.import_model("us/model")
    assert read_spec(spec).written.weights.revision == COMMIT
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert blockc.compile(spec).manifest.weights.revision == COMMIT


def test_a_model_that_snapshot_download_fetched_imports_offline(hub, monkeypatch):
    snapshot_download("us/model", endpoint=constants.ENDPOINT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert imported("us/model").bundle.manifest.weights.revision == COMMIT


@pytest.mark.parametrize(
    ("name", "words"), [("busy", "too many requests"), ("dropped", "download of config.json")]
)
def test_a_busy_hub_and_a_dropped_download_are_the_machines_fault(hub, monkeypatch, name, words):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's attempts
    with pytest.raises(MachineError, match=words):
        blockc.import_model(f"us/{name}")


def test_the_hubs_refusals_each_get_their_message(hub):
    assert "us/gated is gated" in refusal("us/gated")
    assert "serves no such model" in refusal("us/absent")
    assert "has no revision `v9`" in refusal("us/model", revision="v9")
    with pytest.raises(MachineError, match="cannot be reached"):
        blockc.import_model("us/down")
    Path("model/model.safetensors").unlink()
    Path("model/model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "part-1.safetensors"}})
    )
    assert "missing: part-1.safetensors" in refusal("us/model")

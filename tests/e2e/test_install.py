"""The package as users get it: installed into an empty environment outside the checkout."""

import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import blockc
from tests.support import DECODER, ROOT, assert_close, published, saved, torch_encoder
from tests.support.servers import started
from tests.support.text_models import chat_model

pytestmark = pytest.mark.slow


def wheel():
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", "dist", ROOT], check=True)
    return [next(Path("dist").glob("*.whl"))]


def git_url():
    return [f"git+{ROOT.as_uri()}"]


def oldest_libraries():
    return [*wheel(), "onnx==1.23.*", "onnx-ir==1.0.*", "onnxruntime-gpu==1.30.*"]


@pytest.mark.parametrize("requirements", [wheel, git_url, oldest_libraries])
def test_an_installed_package_compiles_a_spec(write_spec, requirements):
    venv.create("env", with_pip=True)
    subprocess.run(
        ["env/bin/pip", "install", "-q", "-c", ROOT / "constraints.txt", *requirements()], check=True
    )
    spec = write_spec(weights={"source": saved(torch_encoder()), "layout": "torch-encoder"})
    published("llama", intermediate_size=40, head_dim=16, num_key_value_heads=2)
    subprocess.run(["env/bin/blockc", "import", "model"], check=True)
    for command in (
        ["model.yaml"],
        [
            "model.yaml",
            "--set",
            "block.attention.heads=16",
            "--set",
            "block.attention.kv_heads=8",
            "--set",
            "block.attention.head_size=4",
        ],
        [spec],
        [spec, "--target", "onnx"],
        [ROOT / "specs/experts.yaml"],
        [ROOT / "specs/encoder-decoder.yaml"],
        *(
            [ROOT / f"specs/{name}.yaml", "--set", "limits.sequence=600"]
            for name in ("longformer", "bigbird")
        ),
        [
            ROOT / "specs/sliding-window.yaml",
            "--set",
            "limits.sequence=600",
            "--set",
            "block.attention.causal=true",
        ],
        [ROOT / "specs/llama-block.yaml", "--set", "block.attention.causal=true"],
    ):
        assert "passed on cpu" in subprocess.check_output(["env/bin/blockc", "compile", *command], text=True)
    shutil.rmtree("model")
    chat_model()
    for command in (["import", "model", "--force"], ["compile", "model.yaml"], ["run", "build/model", "Hi"]):
        subprocess.run(["env/bin/blockc", *command], check=True)
    shutil.rmtree("env")


@pytest.mark.parametrize("requirements", ["runtime", "serve"])
def test_the_slim_install_runs_bundles_with_neither_torch_nor_onnx(
    write_spec, embedder, chatter, requirements
):
    venv.create("env", with_pip=True)
    for arguments in (["-r", ROOT / f"requirements/{requirements}.txt"], ["--no-deps", ROOT]):
        subprocess.run(["env/bin/pip", "install", "-q", *arguments], check=True)
    script = (
        "import blockc, importlib.util, json, sys;"
        "assert not any(map(importlib.util.find_spec, ['torch', 'onnx', 'onnx_ir']));"
        "print(json.dumps(blockc.load(sys.argv[1]).generate([[{'role': 'user', 'content': 'Hi'}]], 9)))"
    )
    found = json.loads(subprocess.check_output(["env/bin/python", "-c", script, chatter.path]))
    assert found == blockc.load(chatter).generate([[{"role": "user", "content": "Hi"}]], 9)
    native = blockc.compile(write_spec(**DECODER), target="native")
    script = "import blockc, sys; print(blockc.load(sys.argv[1]).generate([[1, 2]], 9))"
    found = json.loads(subprocess.check_output(["env/bin/python", "-c", script, native.path]))
    assert found == blockc.load(native).generate([[1, 2]], 9)
    expected = blockc.load(embedder).embed(["the cat"])
    if requirements == "runtime":
        with started("env/bin/python", ROOT / "examples/service.py", embedder.path, 0) as server:
            assert_close(server.request("/", ["the cat"])[1], expected)
    else:
        with started("env/bin/blockc", "serve", embedder.path, "--port", 0) as server:
            assert_close(
                [server.request("/v1/embeddings", {"input": "the cat"})[1]["data"][0]["embedding"]], expected
            )
        for command in (["run", "a"], ["triton", "-o", "repo"], ["build", "-o", "built"]):
            subprocess.run(["env/bin/blockc", command[0], embedder.path, *command[1:]], check=True)
    result = subprocess.run(
        ["env/bin/blockc", "compile", ROOT / "specs/classic.yaml"], capture_output=True, text=True
    )
    assert (result.returncode, "pip install" in result.stderr, "Traceback" in result.stderr) == (
        3,
        True,
        False,
    )
    shutil.rmtree("env")

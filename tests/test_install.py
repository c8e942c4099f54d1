"""The package as users get it: installed into an empty environment outside the checkout."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, published, saved, torch_encoder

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
    shutil.rmtree("env")

"""Bundles of format 3, written by the released code itself."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from tests.support import DECODER, ROOT, TINY, TOKENS, merged

COMMIT = "d08f6df"
_CLASSIFIER = merged(TOKENS, {"head": {"pool": "first"}})
_LINEAR = merged(DECODER, {"block": {"attention": {"kind": "linear"}}})
_ENCODER = {"layers": 1, "block": TINY["block"], "embeddings": DECODER["embeddings"]}
_TRANSLATOR = merged(
    DECODER, {"encoder": _ENCODER, "embeddings": {"start": [1]}, "block": {"cross_attention": True}}
)
_TENSORRT = {"target": "tensorrt", "graph_only": True}
_INDUCTOR = {"target": "inductor", "device": "cpu", "dtype": "fp32", "graph_only": True}
BUNDLES = {
    "cpu classifier": (_CLASSIFIER, {"target": "cpu"}),
    "cpu int4 decoder": (DECODER, {"target": "cpu", "quantize": "int4", "max_loss": 9}),
    "onnx translator": (_TRANSLATOR, {"target": "onnx"}),
    "cuda encoder": (TOKENS, {"target": "cuda"}),
    "cuda decoder": (DECODER, {"target": "cuda"}),
    "tensorrt classifier": (_CLASSIFIER, _TENSORRT),
    "tensorrt linear decoder": (_LINEAR, _TENSORRT),
    "tensorrt translator": (_TRANSLATOR, _TENSORRT),
    "inductor classifier": (_CLASSIFIER, _INDUCTOR),
    "inductor translator": (_TRANSLATOR, _INDUCTOR),
}
_COMPILE = """
import json, sys, blockc
assert blockc.runtime.manifest.FORMAT_VERSION == 3
for name, options in json.loads(sys.argv[1]).items():
    blockc.compile(f"{name}.yaml", name, **options)
"""


def run_released(folder, code, *arguments):
    archive = subprocess.run(["git", "archive", COMMIT, "blockc"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout has no history, and so no commit {COMMIT}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("COV")}
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=folder, env=environment, check=True)


def write_released_bundles(folder, names, **changes):
    """Each one goes into a folder of its name. `changes` replace options of their compiles."""
    for name in names:
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(merged(TINY | {"layers": 1}, BUNDLES[name][0])))
    run_released(folder, _COMPILE, json.dumps({name: BUNDLES[name][1] | changes for name in names}))

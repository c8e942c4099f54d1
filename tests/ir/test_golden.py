"""The IR of each shipped spec on each target, so that a change to it shows in review.

After an intended change, run this file with `--update-golden` and read the diff.
"""

import difflib
from pathlib import Path

import pytest

from blockc.frontend.weights import load_weights
from blockc.ir import build_graph, run_passes
from blockc.onnx.targets import TARGETS
from blockc.spec import read_spec
from tests.support import ROOT


def ir_lines(file, target):
    config = next(iter(TARGETS[target].values()))
    graph = build_graph(file.spec, load_weights(file).parameters)
    return str(run_passes(graph, config.passes)).splitlines()


@pytest.mark.parametrize("spec", sorted((ROOT / "specs").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_ir_is_as_recorded(spec, request):
    """The first target's IR is recorded whole, and each other's as its difference from that."""
    settings = {"layers": 2 if read_spec(spec).written.overrides else 1, "weights": {"seed": 0}}
    file = read_spec(spec, settings | ({"encoder.layers": 1} if read_spec(spec).spec.encoder else {}))
    first, *others = TARGETS
    whole = ir_lines(file, first)
    lines = [f"# {first}", *whole]
    for target in others:
        changes = list(difflib.unified_diff(whole, ir_lines(file, target), n=0))[2:]
        lines += ["", f"# {target}", *(line for line in changes if not line.startswith("@@"))]
    text = "\n".join(lines) + "\n"
    golden = Path(__file__).with_name("golden") / f"{spec.stem}.txt"
    if request.config.getoption("update_golden"):
        golden.write_text(text)
    assert text == golden.read_text()

"""The IR of each shipped spec on each target, so that a change to it shows in review.

After an intended change, run this file with `--update-golden` and read the diff.
"""

import difflib
from pathlib import Path

import pytest

from blockc.backends import BACKENDS
from blockc.driver.compile import optimized_program
from blockc.frontend.weights import load_weights
from blockc.spec import read_spec
from tests.support import ROOT


def ir_lines(file, target):
    config = BACKENDS[target].lowering(BACKENDS[target].dtypes[0])
    return str(optimized_program(file.spec, load_weights(file).parameters, config)).splitlines()


@pytest.mark.parametrize("spec", sorted((ROOT / "specs").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_ir_is_as_recorded(spec, request):
    """The first target's IR is recorded whole, and each other's as its difference from that."""
    settings = {"layers": 2 if read_spec(spec).written.overrides else 1, "weights": {"seed": 0}}
    file = read_spec(spec, settings | ({"encoder.layers": 1} if read_spec(spec).spec.encoder else {}))
    first, *others = sorted(BACKENDS, key=lambda name: name != "cpu")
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

"""A stored program is the program, and a damaged one is refused."""

import json
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest
import yaml

import blockc
from blockc import InputError
from blockc.backends import BACKENDS
from blockc.bundle.folder import sha256
from blockc.driver.compile import optimized_program
from blockc.frontend.weights import load_weights
from blockc.ir import storage
from blockc.ir.storage import read_program, write_program
from blockc.spec import read_spec
from tests.support import edit_json
from tests.support.random_specs import random_spec


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_comes_back_equal(write_spec, tmp_path, seed):
    file = read_spec(write_spec(yaml.safe_dump(random_spec(seed))))
    backend = list(BACKENDS.values())[seed % len(BACKENDS)]
    parameters, path = load_weights(file).rounded(backend.dtypes[0]), tmp_path / "program.json"
    program = optimized_program(file.spec, parameters, backend.lowering(backend.dtypes[0]))
    write_program(path, program, parameters)
    assert read_program(path, parameters) == program
    assert str(read_program(path)) == str(program)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"type":"Linear"', '"type":"system"', "does not know 'system'"),
        ('"heads":4', '"heads":3', "layers.0.attention: expected"),
        ('"causal":', '"casual":', "casual"),
        ('"entries":', "", "Expecting"),
        ('"value":"layer"', '"value":"batch"', "not a valid NormKind"),
    ],
)
def test_a_damaged_program_is_refused_with_the_cause(write_spec, old, new, words):
    folder = blockc.compile(write_spec(layers=1)).path
    path = folder / "program.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=r"damaged: program\.json changed"):
        blockc.load(folder)
    files = json.loads((folder / "manifest.json").read_text())["files"]
    edit_json(folder / "manifest.json", files=files | {path.name: sha256(path)})
    with pytest.raises(InputError, match=f"the IR in .* is damaged: .*{words}"):
        blockc.inspect(folder)


def test_the_stored_names_are_as_recorded(request):
    """Bundles hold these names. One may be added with a default, but any other change needs a migration."""
    lines = [
        f"{name}: {' '.join(x.name for x in fields(kind)) if is_dataclass(kind) else ' '.join(kind)}".rstrip()
        for name, kind in sorted(storage._TYPES.items())
    ]
    golden = Path(__file__).with_name("golden") / "stored-names.txt"
    if request.config.getoption("update_golden"):
        golden.write_text("\n".join(lines) + "\n")
    assert lines == golden.read_text().splitlines()

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import blockc
from blockc import CheckError, InputError
from blockc.backends.onnxruntime.cpu_runner import CpuRunner
from blockc.runtime.batching import plan_calls
from tests.support import MASK, assert_close, assert_padding_rule, saved, states, torch_encoder

IDS = np.arange(MASK.size).reshape(MASK.shape) % 50


@pytest.fixture(scope="module")
def engine(token_bundle):
    return blockc.load(token_bundle)


@pytest.fixture
def copy(token_bundle):
    return Path(shutil.copytree(token_bundle, "moved bündle"))


def test_one_engine_runs_every_shape(build, options):
    model = torch_encoder()
    engine = build(options, weights={"source": saved(model)})
    for batch, length in [(1, 1), (4, 4), (3, 7), (2, 48), (21, 5)]:
        assert_padding_rule(engine, model, states(batch, length, 32), np.ones((batch, length), int))
    assert engine.run(hidden_states=states(0, 3, 32))["last_hidden_state"].shape == (0, 3, 32)


@pytest.mark.parametrize("seed", range(5))
def test_random_masks_in_batches_past_the_limit(build, seed):
    model, random = torch_encoder(), np.random.default_rng(seed)
    mask = (random.random((30, 48)) < random.random((30, 1))).astype(int)
    assert_padding_rule(build(weights={"source": saved(model)}), model, states(30, 48, 32), mask)


@pytest.mark.parametrize("seed", range(20))
def test_every_row_is_planned_once_within_the_limits(seed):
    random = np.random.default_rng(seed)
    lengths, limit = (
        random.integers(random.integers(1, 3000), size=random.integers(1, 200)),
        random.integers(1, 40),
    )
    calls = plan_calls(lengths, limit, 64)
    assert sorted(np.concatenate(calls)) == list(range(len(lengths)))
    assert all(len(rows) == 1 or len(rows) * lengths[rows].max() ** 2 <= 2**22 for rows in calls)
    assert max(map(len, calls)) <= limit


def test_short_rows_are_not_padded_to_a_long_one():
    assert [rows.tolist() for rows in plan_calls(np.array([8, 500, 9, 8]), 32, 384)] == [[1], [2, 0, 3]]
    assert len(plan_calls(np.array([16, 12, 9, 16]), 32, 384)) == 1


def test_inputs_in_any_form(engine):
    expected = engine.run(input_ids=IDS, attention_mask=MASK, token_type_ids=np.zeros_like(IDS))
    assert {name: array.dtype for name, array in expected.items()} == dict.fromkeys(
        ["last_hidden_state", "sentence_embedding"], np.float32
    )
    for inputs in [
        {"attention_mask": MASK.tolist(), "input_ids": IDS.tolist(), "token_type_ids": None},
        {"input_ids": IDS.astype(np.int32), "attention_mask": MASK.astype(np.float32)},
        {"input_ids": IDS.astype(">u2"), "attention_mask": MASK.astype(np.uint8)},
        {"input_ids": IDS.T.copy().T, "attention_mask": MASK.T.copy().T},
        {"input_ids": torch.from_numpy(IDS), "key_padding_mask": torch.from_numpy(MASK == 0)},
    ]:
        np.testing.assert_equal(engine.run(**inputs), expected)
    np.testing.assert_equal(
        engine.run(input_ids=IDS), engine.run(input_ids=IDS, attention_mask=np.ones_like(IDS))
    )


def test_hidden_states_in_any_form(build):
    engine, x = build(), states(3, 5, 32)
    for form in (x.astype(np.float64), x.tolist(), np.asfortranarray(x), x[::-1].copy()[::-1]):
        np.testing.assert_equal(engine.run(hidden_states=form), engine.run(hidden_states=x))
    x[1, 2, 3] = np.nan
    with pytest.raises(InputError, match=r"\[1, 2\] is not finite"):
        engine.run(hidden_states=x)
    with pytest.raises(InputError, match=r"must be \[batch, sequence, 32\]"):
        engine.run(hidden_states=x[..., :31])


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"input_ids": [[1, -1]]}, r"\[0, 1\] is -1"),
        ({"input_ids": [[50]]}, "ids run from 0 to 49"),
        ({"input_ids": np.array([[2**64 - 1]], np.uint64)}, "ids run from"),
        ({"input_ids": [[1]], "token_type_ids": [[2]]}, "ids run from 0 to 1"),
        ({"input_ids": [[1] * 49]}, "49 tokens long, and this model takes 1 to 48"),
        ({"input_ids": [[]]}, "0 tokens long"),
        ({"input_ids": [1, 2]}, "has shape"),
        ({"input_ids": [[1], [1, 2]]}, "pad rows"),
        ({"input_ids": [[1.5]]}, "integers"),
        ({"input_id": [[1]]}, "did you mean `input_ids`"),
        ({"attention_mask": [[1]]}, "`input_ids` is missing"),
        ({"input_ids": [[1]], "attention_mask": [[True]]}, "(?s)Hugging Face.*key_padding_mask.*PyTorch"),
        ({"input_ids": [[1, 2]], "attention_mask": [[0, -np.inf]]}, "holds -inf"),
        ({"input_ids": [[1, 2]], "attention_mask": [[0.0, 0.0]]}, "additive"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "has shape"),
        ({"input_ids": [[1]], "key_padding_mask": [[0]]}, "meaning is unclear"),
        ({"input_ids": [[1]], "key_padding_mask": [[False]], "attention_mask": [[1]]}, "both"),
    ],
)
def test_bad_inputs_raise_and_the_next_call_works(engine, inputs, words):
    with pytest.raises(InputError, match=words):
        engine.run(**inputs)
    assert_close(np.linalg.norm(engine.run(input_ids=[[1]])["sentence_embedding"]), 1)


def test_threads_match_serial_runs_and_results_are_never_reused(engine):
    random = np.random.default_rng(0)
    shapes = random.integers(1, [20, 49], size=(200, 2))
    calls = [
        {"input_ids": random.integers(50, size=s), "attention_mask": random.integers(2, size=s)}
        for s in shapes
    ]
    serial = [{name: array.copy() for name, array in engine.run(**call).items()} for call in calls]
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_equal(list(pool.map(lambda call: engine.run(**call), calls)), serial)


def test_a_moved_bundle_loads_with_no_compiler_imported(copy):
    script = (
        "import sys, blockc; blockc.load(sys.argv[1], threads=1).run(input_ids=[[1]]);"
        "print([m for m in ('torch', 'onnx', 'onnx_ir', 'yaml', 'blockc.spec') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, copy], text=True) == "[]\n"


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "probes.npz", "manifest.json"])
def test_a_damaged_or_missing_file(copy, name):
    content = bytearray((copy / name).read_bytes())
    content[-2] ^= 1
    (copy / name).write_bytes(content)
    with pytest.raises(InputError, match=f"damaged.*{name}|{name} is damaged"):
        blockc.load(copy)
    (copy / name).unlink()
    with pytest.raises(InputError, match=name):
        blockc.load(copy)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format_version": 99}, "format 99.*up to 4"),
        ({"check": None}, "did not finish its check"),
        ({"entries": {}}, "damaged.*its entries must be"),
        ({"files": {}}, "does not list"),
        ({"files": {"../x": ""}}, "damaged"),
    ],
)
def test_manifests_that_cannot_be_trusted(copy, changes, words):
    path = copy / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=words):
        blockc.load(copy)


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_loading_catches_a_wrong_kernel(token_bundle, monkeypatch, factor):
    run = CpuRunner.run
    monkeypatch.setattr(
        CpuRunner, "run", lambda self, inputs: {k: v * factor for k, v in run(self, inputs).items()}
    )
    with pytest.raises(CheckError, match="bundle's own probe"):
        blockc.load(token_bundle)


def test_a_bundle_of_format_1_loads_and_builds(write_spec):
    bundle = blockc.compile(write_spec())
    x, path = states(1, 3, 32), bundle.path / "manifest.json"
    expected, manifest = blockc.load(bundle).run(hidden_states=x), json.loads(path.read_text())
    del manifest["check"]["steps"], manifest["files"]["packed.onnx"], manifest["files"]["program.json"]
    fields = "producer files name target dtype tf32 plan parameters signature weights versions check against"
    kept = [*fields.split(), "unconfirmed", "fusions", "taps", "spec"]
    path.write_text(json.dumps({"format_version": 1} | {name: manifest[name] for name in kept}))
    for folder in (bundle, blockc.build(bundle, "rebuilt")):
        assert_close(
            blockc.load(folder).run(hidden_states=x)["last_hidden_state"], expected["last_hidden_state"]
        )

"""A bundle appears whole or not at all, and nothing else is touched."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import blockc
from blockc import InputError, MachineError
from blockc.bundle import publish
from tests.support import contents

STAGES = ["Reading the weights", "Writing the graph", "Running the reference", "Checking the engine"]


def at(stage, action):
    return lambda current, *_: action() if current == stage else None


def raising(error):
    def action():
        raise error

    return action


@pytest.fixture
def spec(write_spec):
    path = write_spec()
    blockc.compile(path, "out/bundle")
    return path


def test_compiling_again_gives_the_same_bytes(spec):
    before = contents("out")
    blockc.compile(spec, "out/bundle")
    assert contents("out") == before
    assert set(before) == {
        f"bundle/{name}"
        for name in (
            "manifest.json",
            "model.onnx",
            "model.onnx.data",
            "packed.onnx",
            "probes.npz",
            "program.json",
            "spec.yaml",
        )
    }


@pytest.mark.parametrize("stage", STAGES)
def test_an_interrupted_compile_leaves_the_previous_bundle(spec, stage):
    before = contents("out")
    with pytest.raises(KeyboardInterrupt):
        blockc.compile(
            spec, "out/bundle", set=["weights.seed=1"], progress=at(stage, raising(KeyboardInterrupt))
        )
    assert contents("out") == before


def test_a_full_disk_leaves_the_previous_bundle(spec):
    before, full = contents("out"), OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(MachineError, match="No space left"):
        blockc.compile(spec, "out/bundle", progress=at("Writing the graph", raising(full)))
    assert contents("out") == before


def test_a_killed_compile_leaves_the_previous_bundle_and_is_swept_up(spec):
    before = contents("out")
    script = (
        "import os, sys, blockc; blockc.compile(sys.argv[1], 'out/bundle', set=['weights.seed=1'],"
        "progress=lambda stage, *_: stage == 'Checking the engine' and os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", script, spec]).returncode == -signal.SIGKILL
    assert before.items() < contents("out").items()
    blockc.compile(spec, "out/bundle")
    assert contents("out") == before


def test_concurrent_compiles_and_loads_see_only_whole_bundles(spec):
    with ThreadPoolExecutor(4) as pool:
        jobs = [
            pool.submit(blockc.compile, spec, "out/bundle", set={"weights.seed": seed})
            for seed in range(1, 13)
        ]
        seeds = {blockc.load("out/bundle").bundle.manifest.weights.seed}
        while not all(job.done() for job in jobs):
            seeds.add(blockc.load("out/bundle").bundle.manifest.weights.seed)
    assert [job.result().manifest.weights.seed for job in jobs] == list(range(1, 13))
    assert len(seeds) > 1
    assert [path.name for path in Path("out").iterdir()] == ["bundle"]


def test_a_loaded_engine_outlives_its_bundle(spec):
    engine, x = blockc.load("out/bundle"), [[[0.5, -1.0] * 16]]
    before = engine.run(hidden_states=x)["last_hidden_state"]
    blockc.compile(spec, "out/bundle", set=["weights.seed=1"])
    assert (engine.run(hidden_states=x)["last_hidden_state"] == before).all()


def test_file_systems_that_cannot_swap_folders(spec, monkeypatch):
    monkeypatch.setattr(publish, "_exchange", lambda *_: False)
    blockc.compile(spec, "out/bundle", set=["weights.seed=1"])
    assert blockc.load("out/bundle").bundle.manifest.weights.seed == 1
    assert [path.name for path in Path("out").iterdir()] == ["bundle"]


@pytest.mark.parametrize(
    ("output", "file"),
    [
        ("out/bundle", "out/bundle/notes.txt"),
        ("out/bundle", "out/bundle/model.onnx"),
        ("out/bundle", "out/bundle/sub/model.onnx"),
        ("out/mine", "out/mine/model.onnx"),
        ("out/mine", "out/mine/manifest.json"),
        ("out/mine", "out/mine"),
        ("out/mine/inside", "out/mine"),
        ("out", "out/notes.txt"),
    ],
)
def test_files_that_blockc_did_not_write_are_never_touched(spec, output, file):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text('{"files": {"manifest.json": ""}}')
    before = contents("out")
    with pytest.raises(InputError, match="with -o"):
        blockc.compile(spec, output)
    assert contents("out") == before


def test_a_file_that_arrives_during_the_compile_is_kept(spec):
    notes = Path("out/bundle/notes.txt")
    with pytest.raises(InputError, match=r"notes\.txt"):
        blockc.compile(spec, "out/bundle", progress=at("Checking the engine", notes.touch))
    assert notes.exists()


def test_empty_folders_links_and_incomplete_bundles_are_written_to(spec):
    Path("empty").mkdir()
    Path("link").symlink_to("out/bundle")
    Path("out/bundle/model.onnx.data").unlink()
    for output in ("empty", "link"):
        assert blockc.load(blockc.compile(spec, output)).bundle.path == Path(output)
    assert Path("link").is_symlink()


def test_a_private_folder_stays_private(spec):
    Path("out/bundle").chmod(0o700)
    assert blockc.compile(spec, "out/bundle").path.stat().st_mode & 0o777 == 0o700


def test_a_bundle_is_as_readable_as_any_new_file(spec):
    Path("plain").mkdir()
    Path("plain/file").touch()
    assert Path("out/bundle").stat().st_mode == Path("plain").stat().st_mode
    assert {entry.stat().st_mode for entry in os.scandir("out/bundle")} == {Path("plain/file").stat().st_mode}


@pytest.mark.parametrize(
    "changes",
    [
        {"width": 1_000_000},
        {"block": {"attention": {"causal": True, "window": 2**20}}, "limits": {"sequence": 2**21}},
        {"width": 16384, "layers": 1000},
        {"width": 8192, "embeddings": {"vocab": 16_000_000}},
    ],
)
def test_a_model_too_large_is_refused_before_anything_is_made(write_spec, changes):
    with pytest.raises(InputError, match="too large for this machine"):
        blockc.compile(write_spec(**changes))
    assert not Path("build").exists()

"""An engine in a service's process: its files change, it forks, it has few cores or too little memory."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import blockc
from blockc import InputError, MachineError
from blockc.backends import cores
from blockc.backends.onnxruntime import library as ort_library
from tests.support import DECODER, TOKENS, cli, merged

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
MEMORY = """
import blockc, numpy as np, resource, sys
def mib(name):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name)) / 1024
"""


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("options", [{}, {"target": "onnx"}, {"quantize": "int8"}], ids=str)
def test_an_engine_keeps_the_bytes_that_it_verified(write_spec, options):
    spec = write_spec(**merged(DECODER, {"width": 128, "layers": 1, "embeddings": {"vocab": 2000}}))
    live = blockc.compile(spec, "live", **options)
    engine = blockc.load(live)

    def answers():
        return engine.run(input_ids=[[5, 1999]])["logits"].tolist(), engine.generate([[5]], 3)

    before = answers()
    for file in live.path.iterdir():
        with file.open("r+b") as content:  # in place, as `cp` writes
            content.write(bytes(file.stat().st_size))
    assert answers() == before


def test_a_bundle_that_is_overwritten_while_it_loads_is_not_mixed(write_spec, monkeypatch):
    live, new = (blockc.compile(write_spec(**TOKENS, weights={"seed": n}), f"bundle{n}") for n in range(2))
    expected, open_session = blockc.load(new).run(input_ids=[[5]]), ort_library.onnxruntime.InferenceSession

    def overwritten_first(*arguments, **options):
        monkeypatch.setattr(ort_library.onnxruntime, "InferenceSession", open_session)
        shutil.copytree(new.path, live.path, dirs_exist_ok=True)
        return open_session(*arguments, **options)

    monkeypatch.setattr(ort_library.onnxruntime, "InferenceSession", overwritten_first)
    engine = blockc.load(live.path)
    assert engine.bundle.manifest.weights.seed == 1
    np.testing.assert_equal(engine.run(input_ids=[[5]]), expected)


@on_linux
def test_the_weights_are_held_once(write_spec):
    bundle = blockc.compile(
        write_spec(width=512, layers=3, embeddings={"vocab": 20000}, limits={"sequence": 8})
    )
    code = """
import blockc.backends.onnxruntime.cpu_runner, blockc.runtime.loading
before = mib("VmRSS")
engine = blockc.load(sys.argv[1])
print(mib("VmRSS") - before)
"""
    held = float(python(MEMORY + code, bundle.path))
    assert held < 1.5 * 4 * bundle.manifest.parameters / 2**20


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.parametrize("ending", ["", "engine.close()", "del engine"])
def test_a_forked_child_runs_and_exits(token_bundle, ending):
    code = f"""
import blockc, os, signal, sys
engine = blockc.load(sys.argv[1], threads=2)
answer = lambda: engine.run(input_ids=[[5] * 40] * 8)["sentence_embedding"].tolist()
expected = answer()
if child := os.fork():
    print(os.waitpid(child, 0)[1], answer() == expected)
else:
    signal.alarm(60)
    assert answer() == expected
    {ending}
"""
    assert python(code, token_bundle.path) == "0 True\n"


def test_pickling_an_engine_names_the_remedy(token_bundle):
    with pytest.raises(InputError, match=r"cannot be pickled.*\n.*blockc\.load"):
        pickle.dumps(blockc.load(token_bundle))


@pytest.mark.parametrize(
    ("allowed", "group", "files", "threads"),
    [
        (16, "0::/", {"cpu.max": "max 100000"}, 8),
        (2, "0::/", {}, 2),
        (16, "0::/", {"cpu.max": "200000 100000"}, 2),
        (16, "0::/", {"cpu.max": "10000 100000"}, 1),
        (16, "0::/pod/own", {"pod/cpu.max": "300000 100000", "pod/own/cpu.max": "max 100000"}, 3),
        (
            16,
            "4:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            4,
        ),
        (16, "4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_threads_follow_the_affinity_and_the_quota(monkeypatch, tmp_path, allowed, group, files, threads):
    """On 8 cores of two hardware threads each."""
    siblings = {f"cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
    for name, text in (files | siblings | {"membership": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    for name, path in {
        "_CGROUPS": tmp_path,
        "_CPUS": tmp_path,
        "_MEMBERSHIP": tmp_path / "membership",
    }.items():
        monkeypatch.setattr(cores, name, path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    assert ort_library.new_options().intra_op_num_threads == threads


@on_linux
@pytest.mark.parametrize(
    "block",
    [
        {},
        {"attention": {"causal": True}},
        {"attention": {"softcap": 5.0, "causal": True}},
        {"cross_attention": True},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "positions", [None, pytest.param({"kind": "alibi"}, marks=pytest.mark.slow)], ids=str
)
def test_working_memory_is_linear_in_the_length(write_spec, block, positions):
    """The scores of all pairs would take 1 GiB."""
    bundle = blockc.compile(write_spec(layers=1, block=block, positions=positions, limits={"sequence": 8192}))
    code = """
engine = blockc.load(sys.argv[1])
before = mib("VmHWM")
engine.run(**{name: np.ones((1, 8192, 32)) for name in engine.signature.inputs if name.endswith("states")})
print(mib("VmHWM") - before)
"""
    assert float(python(MEMORY + code, bundle.path)) < 400


@on_linux
def test_running_out_of_memory_is_a_machine_error(write_spec):
    spec = write_spec(
        **merged(DECODER, {"layers": 1, "embeddings": {"vocab": 20000}, "limits": {"batch": 256}})
    )
    code = """
engine = blockc.load(sys.argv[1], threads=1)
resource.setrlimit(resource.RLIMIT_AS, [int(mib("VmSize") + 200) << 20] * 2)
for call in (lambda: engine.run(input_ids=np.ones((256, 48), int)), lambda: engine.run(input_ids=[[1]])):
    try:
        print(call()["logits"].shape)
    except blockc.MachineError as error:
        print(error.problems[0].remedy)
"""
    printed = python(MEMORY + code, blockc.compile(spec).path)
    assert printed == "send smaller batches, or lower `limits`\n(1, 1, 20000)\n"


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_so_it_is_in_a_compile(write_spec, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr("blockc.driver.compile.run_passes", fail)
    with pytest.raises(MachineError, match="ran out of memory"):
        blockc.compile(write_spec())


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"width": 64, "layers": 4, "positions": {"kind": "alibi"}, "limits": {"sequence": 8192}},
        merged(
            DECODER, {"embeddings": {"vocab": 150_000}, "head": {"tied": True}, "limits": {"sequence": 2048}}
        ),
    ],
    ids=["alibi", "vocabulary"],
)
def test_compiling_a_small_model_takes_under_2_gb(write_spec, changes):
    spec = write_spec(**merged(changes, {"limits": {"batch": 64}}))
    peak = float(python(MEMORY + "blockc.compile(sys.argv[1], target='cpu')\nprint(mib('VmHWM'))", spec))
    print(peak)
    assert peak < 2e9 / 2**20


def test_a_loop_of_links_is_bad_input(write_spec, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    result = cli("compile", write_spec(), "-o", "loop/bundle")
    assert (result.returncode, "loop of symbolic links" in result.stderr) == (2, True)

import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import blockc
from blockc.spec import json_schema
from tests.support import cli


def test_compile_prints_a_summary_and_writes_the_default_folder(write_spec):
    result = cli("compile", write_spec(name="demo"), "--target", "onnx", "--no-fuse", "--set", "layers=1")
    assert result.returncode == 0
    for words in (
        "onnx on cpu, fp32",
        "12,704, RANDOM weights",
        "attention 0/1 (fusion is turned off)",
        "budget",
        "build/demo",
    ):
        assert words in result.stdout
    assert blockc.load("build/demo").bundle.summary() == result.stdout.rstrip()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--set", "block.attention.heads=5", "--set", "widht=3"], "do not divide"),
        (["--target", "gpu"], "no target `gpu`"),
        (["--target", "cpu", "--dtype", "fp16"], "cannot compute in `fp16`"),
        (["--weights", "absent.pt"], "no checkpoint at"),
        (["--bogus"], "No such option"),
    ],
)
def test_bad_input_is_exit_2_with_no_traceback(write_spec, arguments, words):
    result = cli("compile", write_spec(), *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("path", ["absent.yaml", "."])
def test_a_spec_that_cannot_be_read(path):
    result = cli("compile", path)
    assert (result.returncode, result.stderr[:18]) == (2, "error: cannot read")


def test_schema_and_version():
    assert json.loads(cli("schema").stdout) == json_schema()
    assert cli("--version").stdout == f"blockc {blockc.__version__}\n"


def test_a_terminal_shows_progress(write_spec):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "blockc", "compile", write_spec()]
    with subprocess.Popen(
        command, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux signals the end of a terminal
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert b"Loading the compiler" in shown


def test_sigterm_leaves_nothing_behind(write_spec):
    process = subprocess.Popen(
        [sys.executable, "-m", "blockc", "compile", write_spec(width=512, layers=24), "-o", "out/x"]
    )
    while process.poll() is None and not list(Path().glob("out/.*/bundle/*")):
        time.sleep(0.01)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert not list(Path("out").iterdir())

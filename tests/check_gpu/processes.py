"""Runs commands until a deadline, each in a process group of its own."""

import getpass
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from tests.check_gpu.packages import ROOT

PASSED, SKIPPED, FAILED, CRASHED, LATE = "passed", "skipped", "FAILED", "CRASHED", "OUT OF TIME"
NOT_STARTED, INTERRUPTED = "NOT STARTED", "INTERRUPTED"
# The tests run side by side, so each takes one core.
_FOR_TESTS = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
_POLL_SECONDS = 0.2

interrupted = threading.Event()
"""Once it is set, every deadline has passed."""


@dataclass(frozen=True)
class Outcome:
    verdict: str
    output: str
    seconds: float = 0

    @property
    def is_a_failure(self):
        return self.verdict not in (PASSED, SKIPPED)


def run_python(arguments, deadline, environment=None, on_output=lambda output: None):
    """`on_output` is given all the output so far, whenever there is more."""
    began, output = time.monotonic(), ""
    if began >= deadline or interrupted.is_set():
        return Outcome(NOT_STARTED, "")
    # Its temporary files go in a folder of ours, since a process that is stopped cannot remove them.
    with (
        tempfile.NamedTemporaryFile("a") as log,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    ):
        process = subprocess.Popen(
            [sys.executable, "-u", "-X", "faulthandler", *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | _shared_settings() | {"TMPDIR": scratch} | (environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            while (
                process.poll() is None and time.monotonic() < deadline and not interrupted.wait(_POLL_SECONDS)
            ):
                if output != (output := _read(log.name)):
                    on_output(output)
            is_late = process.poll() is None
        finally:
            _stop(process)
        output, status = _read(log.name), process.returncode
    if not is_late and status < 0:
        output += f"\nThe process died of {signal.Signals(-status).name}."
    if is_late:
        output += "\nThe check stopped this process. Any 'Fatal Python error' above shows where it was."
    stopped = INTERRUPTED if interrupted.is_set() else LATE
    verdict = stopped if is_late else CRASHED if status < 0 else FAILED if status else PASSED
    return Outcome(verdict, output, time.monotonic() - began)


def run_test(test, device, deadline):
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--device={device}"]
        options += [f"--junit-xml={results}", f"--basetemp={folder}/work"]
        outcome = run_python(["-m", "pytest", *options, test], deadline, _FOR_TESTS)
        if outcome.verdict != PASSED:
            return outcome
        if not results.exists():
            return Outcome(CRASHED, f"{outcome.output}\nThe process left with no verdict.", outcome.seconds)
        skipped = ElementTree.parse(results).find(".//skipped")
    return outcome if skipped is None else Outcome(SKIPPED, skipped.get("message"), outcome.seconds)


def _shared_settings():
    """Inductor's own cache would follow TMPDIR, and every test would compile its headers again."""
    cache = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    return {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR", str(cache)),
    }


def _read(path):
    return Path(path).read_text(errors="replace")


def _stop(process):
    """SIGABRT makes Python print where each of its threads is."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        process.send_signal(signal.SIGABRT)
        process.wait(2)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()

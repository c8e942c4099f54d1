"""Runs the GPU tests that matter most on every target that this machine has, and then the benchmark.

The exit status is 0 if all passed, 1 if anything failed or ran out of time, and 3 if the machine lacks a
package or has no target that can run.
"""

import argparse
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tests.check_gpu import packages
from tests.check_gpu.packages import MACHINE_LACKS_SOMETHING, ROOT
from tests.check_gpu.processes import PASSED, SKIPPED, Outcome, interrupted, run_python, run_test
from tests.check_gpu.report import Report

# Named here, since this process imports nothing of blockc.
TARGETS = ("tensorrt", "tensorrt-rtx", "cuda", "inductor")
_MINUTES, _CORES = 9, 16
_SHARE_FOR_TESTS = 0.5
_SECONDS_TO_FINISH = 5
# The benchmark's own clock starts after its imports.
_SECONDS_TO_IMPORT = 25
_MIB_FOR_EACH_TEST = 1500
_REPORTED_PACKAGES = (
    *("torch", "triton", "transformers", "onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu"),
    *("tensorrt", "tensorrt-rtx", "cuda-bindings"),
)


def positive(kind):
    def number(text):
        if not 0 < (value := kind(text)) < float("inf"):
            raise ValueError(text)
        return value

    number.__name__ = f"positive {kind.__name__}"  # for argparse's message
    return number


def parse_arguments(cores):
    parser = argparse.ArgumentParser("python -m tests.check_gpu", description=__doc__)
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="With `cpu`, only `inductor` is tested and the benchmark is tiny, which shows that this works.",
    )
    parser.add_argument(
        "--minutes",
        type=positive(float),
        default=_MINUTES * max(1, _CORES / cores),
        help=f"For everything. Default: {_MINUTES}, or more in proportion on fewer than {_CORES} cores.",
    )
    parser.add_argument(
        "--jobs", type=positive(int), help="Tests at a time. Default: one a core, if the GPU's memory allows."
    )
    parser.add_argument(
        "--report", type=Path, default=Path("build/gpu-check.md"), help="Default: %(default)s"
    )
    return parser.parse_args()


def first_line_of(*command):
    try:
        output = subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return output.partition("\n")[0]


def describe_machine(device, cores):
    query = "--query-gpu=name,memory.total,driver_version"
    visible = [f"--id={first}"] if (first := os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]) else []
    gpu = first_line_of("nvidia-smi", query, "--format=csv,noheader", *visible)
    return {
        "GPU and driver": gpu
        if device == "cuda"
        else "none: this run is on the CPU, and proves nothing of a GPU",
        "system": f"{platform.platform()}, {cores} cores",
        "blockc": first_line_of("git", "describe", "--always", "--dirty"),
        "Python": platform.python_version(),
        **{name: version for name in _REPORTED_PACKAGES if (version := packages.version_of(name))},
    }


def default_jobs(gpu, cores):
    memory = re.search(r"(\d+) MiB", gpu)
    return min(cores, max(1, int(memory[1]) // _MIB_FOR_EACH_TEST)) if memory else cores


def survey_target(target, device, deadline):
    if device == "cpu" and target != "inductor":
        return Outcome(PASSED, ""), {"obstacle": "it needs a GPU"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "survey.json")
        outcome = run_python(["-m", "tests.check_gpu.survey", target, device, path], deadline)
        if outcome.verdict != PASSED:
            return outcome, {"obstacle": f"looking for it ended as {outcome.verdict}"}
        return outcome, json.loads(path.read_text())


def take_survey(report, device, deadline):
    """The tests to run, most important first, and whether PyTorch has a GPU."""
    with ThreadPoolExecutor(len(TARGETS)) as pool:
        answers = dict(
            zip(TARGETS, pool.map(lambda x: survey_target(x, device, deadline), TARGETS), strict=True)
        )
    report.targets = {target: survey.get("obstacle") for target, (_, survey) in answers.items()}
    report.broken_targets = {
        target: outcome for target, (outcome, _) in answers.items() if outcome.is_a_failure
    }
    surveys = [survey for _, survey in answers.values()]
    ranked = sorted(test for survey in surveys for test in survey.get("tests", []))
    return [test for _, test in ranked], any(survey.get("torch_has_gpu") for survey in surveys)


def run_tests(report, tests, device, jobs, deadline):
    report.tests = dict.fromkeys(tests)
    report.write()
    with ThreadPoolExecutor(jobs) as pool:
        running = {pool.submit(run_test, test, device, deadline): test for test in tests}
        for finished in as_completed(running):
            test, outcome = running[finished], finished.result()
            report.tests[test] = outcome
            report.write()
            print(f"{outcome.verdict:<12}{outcome.seconds:>4.0f} s  {test.partition('::')[2]}", flush=True)


def run_benchmark(report, device, deadline):
    def show(output):
        print(output.removeprefix(report.benchmark), end="", flush=True)
        report.benchmark = output
        report.write()

    minutes = (deadline - time.monotonic() - _SECONDS_TO_IMPORT) / 60
    options = [f"--minutes={minutes}", f"--device={device}", *["--small"] * (device == "cpu")]
    report.benchmark = ""
    outcome = run_python(["-m", "benchmarks.gpu", *options], deadline, {"HF_HUB_OFFLINE": "1"}, show)
    show(outcome.output)
    return outcome


def check(report, options, cores, began):
    """Returns the exit status."""
    allowed = 60 * options.minutes - _SECONDS_TO_FINISH
    tests, torch_has_gpu = take_survey(report, options.device, began + allowed)
    if not tests:
        report.verdict = "INTERRUPTED." if interrupted.is_set() else "No target could run."
        for target, obstacle in report.targets.items():
            print(f"error: {target}: {obstacle}", file=sys.stderr)
        if options.device == "cuda":
            print(
                "     = help: to see that this check works without a GPU, add --device cpu", file=sys.stderr
            )
        return 1 if report.broken_targets else MACHINE_LACKS_SOMETHING
    jobs = options.jobs or default_jobs(report.machine["GPU and driver"], cores)
    run_tests(report, tests, options.device, jobs, began + _SHARE_FOR_TESTS * allowed)
    if options.device == "cpu" or torch_has_gpu:
        benchmark = run_benchmark(report, options.device, began + allowed)
    else:
        benchmark = Outcome(SKIPPED, "It needs PyTorch's CUDA build, for its clock and its peers.")
        report.benchmark = benchmark.output
    has_failed = any(
        outcome.is_a_failure
        for outcome in (*report.broken_targets.values(), *report.tests.values(), benchmark)
    )
    word = "INTERRUPTED" if interrupted.is_set() else "FAILED" if has_failed else "Passed"
    place = "a GPU" if options.device == "cuda" else "the CPU"
    report.verdict = (
        f"{word} on {place}, in {time.monotonic() - began:.0f} s. "
        f"Tests: {report.tally()}. Benchmark: {benchmark.verdict.lower()}."
    )
    return int(has_failed)


def main():
    began, cores = time.monotonic(), len(os.sched_getaffinity(0))
    options = parse_arguments(cores)
    packages.require(["pytest"])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: interrupted.set())
    report = Report(options.report)
    report.machine = describe_machine(options.device, cores)
    try:
        options.report.parent.mkdir(parents=True, exist_ok=True)
        report.write()
    except OSError as error:
        print(f"error: cannot write the report {options.report}: {error.strerror}", file=sys.stderr)
        return MACHINE_LACKS_SOMETHING
    print(
        f"Writing {options.report} as the check goes. It ends within {options.minutes:g} minutes.", flush=True
    )
    status = check(report, options, cores, began)
    report.write()
    print(f"\n{report.verdict} See {options.report}")
    return status


if __name__ == "__main__":
    sys.exit(main())

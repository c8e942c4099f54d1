"""The Markdown report. It is written again at every change, so that a run which is cut off leaves one."""

import re
from collections import Counter

from tests.check_gpu.processes import SKIPPED


class Report:
    def __init__(self, path):
        self.path = path
        self.verdict = "Not finished."
        self.machine = {}
        self.targets = {}
        """Why each cannot run, or None."""
        self.tests = {}
        """Each one's outcome, or None while it waits or runs."""
        self.benchmark = "It has not started."
        self.broken_targets = {}
        """The outcome of each search for a target that did not come to an answer."""

    def tally(self):
        counts = Counter(outcome.verdict.lower() if outcome else "waiting" for outcome in self.tests.values())
        return ", ".join(f"{count} {verdict}" for verdict, count in counts.items())

    def write(self):
        sections = ["# blockc's GPU check", f"**{self.verdict}**"]
        sections += ["## Machine", _table(["what", "version"], self.machine.items())]
        if self.targets:
            rows = [(name, f"no: {why}" if why else "yes") for name, why in self.targets.items()]
            sections += ["## Targets", _table(["target", "runs here"], rows)]
        if self.tests:
            rows = [_test_row(test, outcome) for test, outcome in self.tests.items()]
            sections += ["## Tests", self.tally(), _table(["test", "verdict", "seconds"], rows)]
            sections += ["## Benchmark", _verbatim(self.benchmark)]
        failures = {
            test: outcome
            for test, outcome in (self.broken_targets | self.tests).items()
            if outcome and outcome.is_a_failure and outcome.output
        }
        sections += ["## Failures"] if failures else []
        for test, outcome in failures.items():
            sections += [f"### `{test}`", outcome.verdict, _verbatim(outcome.output)]
        self.path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _test_row(test, outcome):
    name = test.partition("::")[2]
    if not outcome:
        return name, "waiting", ""
    verdict = f"{SKIPPED}: {outcome.output}" if outcome.verdict == SKIPPED else outcome.verdict
    return name, verdict, f"{outcome.seconds:.0f}"


def _table(header, rows):
    return "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in [header, ["---"] * len(header), *rows])


def _cell(text):
    return re.sub(r"([\\|<*`]|\](?=\())", r"\\\1", " ".join(str(text).split()))


def _verbatim(text):
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text.strip()}\n{fence}"

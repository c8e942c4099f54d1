"""Whether one target runs on this machine, and which tests are its own. Run as: TARGET DEVICE OUTPUT.json

Each target has a process of its own, because a broken library can crash whatever loads it.
"""

import json
import sys
from pathlib import Path

import pytest
import torch

from blockc import MachineError
from blockc.backends import BACKENDS


class Collector:
    def pytest_collection_finish(self, session):
        self.tests = [(item.nodeid, item.callspec.params["placement"]) for item in session.items]


def survey(target, device):
    try:
        BACKENDS[target].require_builder(device)
    except MachineError as error:
        return {"obstacle": "; ".join(f"{each.cause} ({each.remedy})" for each in error.problems)}
    collector = Collector()
    if status := pytest.main(
        ["--collect-only", "-qq", "-m", "essential", "tests/test_on_gpu.py"], [collector]
    ):
        sys.exit(status)
    ranked = [(rank, test) for rank, (test, own) in enumerate(collector.tests) if own == target]
    return {"tests": ranked, "torch_has_gpu": torch.cuda.is_available()}


if __name__ == "__main__":
    target, device, output = sys.argv[1:]
    Path(output).write_text(json.dumps(survey(target, device)))

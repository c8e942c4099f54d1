"""Which targets run on this machine, and which tests are theirs. Run as: DEVICE OUTPUT.json

It has a process of its own, because a broken driver can crash whatever asks it.
"""

import json
import sys
from pathlib import Path

import pytest
import torch

from blockc import MachineError
from blockc.engines import GPU_TARGETS, INDUCTOR
from blockc.engines.availability import require_builder


def obstacle(target, device):
    if device == "cpu" and target != INDUCTOR:
        return "it needs a GPU"
    try:
        require_builder(target, device)
    except MachineError as error:
        return "; ".join(f"{problem.cause} ({problem.remedy})" for problem in error.problems)
    return None


class Collector:
    def pytest_collection_finish(self, session):
        self.tests = [(item.nodeid, item.callspec.params["placement"]) for item in session.items]


def main(device, output):
    obstacles, collector = {target: obstacle(target, device) for target in GPU_TARGETS}, Collector()
    if status := pytest.main(
        ["--collect-only", "-qq", "-m", "essential", "tests/test_on_gpu.py"], [collector]
    ):
        sys.exit(status)
    survey = {
        "obstacles": obstacles,
        "tests": [test for test, target in collector.tests if not obstacles[target]],
        "torch_has_gpu": torch.cuda.is_available(),
    }
    Path(output).write_text(json.dumps(survey))


if __name__ == "__main__":
    main(*sys.argv[1:])

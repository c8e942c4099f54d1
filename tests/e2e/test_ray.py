"""The Ray Serve example, with a replica killed. `make test-slow` installs Ray beside a slim blockc."""

import os
import subprocess

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def test_the_service_goes_on_when_a_replica_is_killed(embedder, tmp_path):
    # Its own processes too, so that none outlives the test.
    namespaces = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    scenario = [ROOT / ".venv-ray/bin/python", ROOT / "tests/support/ray_scenario.py", embedder.path]
    variables = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    variables |= {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": f"{ROOT}:{ROOT / 'examples'}"}
    variables["HOME"] = str(tmp_path)  # Ray saves a token there
    command = [*namespaces, "sh", "-c", 'ip link set lo up && "$@"', "sh", *scenario]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert "the service went on" in result.stdout, result.stderr[-6000:]

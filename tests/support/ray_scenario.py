"""Run by `test_ray.py`, in Ray's own environment and a network namespace that has only loopback."""

import json
import os
import signal
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import ray
import ray_serve
from ray import serve

import blockc

TEXTS = [" ".join("abcdefgh"[: 1 + number % 8]) for number in range(64)]


def post(content):
    try:
        with urllib.request.urlopen("http://127.0.0.1:8000", json.dumps(content).encode(), 120) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def replicas():
    (deployment,) = (
        serve.context._get_global_client()
        .get_serve_details()["applications"]["default"]["deployments"]
        .values()
    )
    return {each["pid"] for each in deployment["replicas"] if each["state"] == "RUNNING"}


def assert_right(expected):
    with ThreadPoolExecutor(16) as pool:
        statuses, answers = zip(*pool.map(post, [*TEXTS, 5, "a " * 99, *TEXTS]), strict=True)
    assert statuses == (*[200] * len(TEXTS), 400, 400, *[200] * len(TEXTS)), statuses
    np.testing.assert_allclose(
        answers[: len(TEXTS)] + answers[-len(TEXTS) :], [*expected] * 2, rtol=0, atol=2e-5
    )


def main(bundle):
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    ray.cloudpickle.register_pickle_by_value(ray_serve)  # as when it is the main program
    ray.init(include_dashboard=False, num_cpus=3, _node_ip_address="127.0.0.1", object_store_memory=2**27)
    ray_serve.start(bundle, 3)
    expected, before = blockc.load(bundle).embed(TEXTS), replicas()
    assert len(before) == 3
    assert_right(expected)
    os.kill(victim := min(before), signal.SIGKILL)
    deadline = time.monotonic() + 180
    while True:  # from the moment of the kill until a new replica runs
        assert_right(expected)
        if len(now := replicas()) == 3 and victim not in now:
            break
        assert time.monotonic() < deadline
    assert_right(expected)
    serve.shutdown()
    print("the service went on")


if __name__ == "__main__":
    main(sys.argv[1])

"""`blockc serve` in a process of its own, on loopback, and plain requests to it."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import openai
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype


class Server:
    def __init__(self, process):
        self.process, line = process, process.stdout.readline()
        assert "at http://127.0.0.1:" in line, line + process.stdout.read()
        self.address = re.search(r"127\.0\.0\.1:\d+", line)[0]

    def connect(self):
        return http.client.HTTPConnection(self.address, timeout=120)

    def request(self, path, body=None, headers=None):
        with closing(self.connect()) as connection:
            return ask(connection, path, body, headers)

    def openai(self, key="none"):
        return openai.OpenAI(base_url=f"http://{self.address}/v1", api_key=key, max_retries=0)

    def triton(self):
        return triton.InferenceServerClient(self.address)

    def metric(self, name, **labels):
        samples = (
            x
            for family in text_string_to_metric_families(self.request("/metrics")[1].decode())
            for x in family.samples
        )
        return sum(x.value for x in samples if x.name == name and labels.items() <= x.labels.items())

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} stays {self.metric(name)}"
            time.sleep(0.005)


def ask(connection, path, body=None, headers=None):
    """The status, and the body: parsed if it is JSON."""
    content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("GET" if body is None else "POST", path, content, headers or {})
    response = connection.getresponse()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.load(response) if is_json else response.read()


@contextmanager
def started(*command, **variables):
    environment = {name: x for name, x in os.environ.items() if name != "BLOCKC_API_KEY"} | variables
    arguments = {"stdout": subprocess.PIPE, "text": True, "env": environment}
    with subprocess.Popen([*map(str, command)], **arguments) as process:
        try:
            yield Server(process)
        finally:
            process.kill()


def serving(bundle, *options, **variables):
    return started(sys.executable, "-m", "blockc", "serve", bundle.path, "--port", 0, *options, **variables)


def triton_inputs(arrays, binary=True):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
        for name, x in arrays.items()
    ]


def binary_request(arrays, outputs=None):
    """The body and the headers, as tritonclient writes them."""
    wanted = outputs and [triton.InferRequestedOutput(name) for name in outputs]
    body, length = triton.InferenceServerClient.generate_request_body(triton_inputs(arrays), wanted)
    return body, {"Inference-Header-Content-Length": length}


def tensor(name="input_ids", data=(1, 2), shape=None, datatype="INT64", **more):
    return {"name": name, "shape": shape or [1, len(data)], "datatype": datatype, "data": data, **more}

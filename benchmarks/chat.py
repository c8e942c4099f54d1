"""Times `blockc serve` beside llama.cpp's server, on the same chat requests."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import snapshot_download

from benchmarks import llama, results
from benchmarks.clients import request, send_all, serving
from benchmarks.harness import race, run_python, typical_seconds
from benchmarks.interfaces import MODELS, OPTIONS, SCHEMA, table
from benchmarks.text import sentences

FOLDER = results.FOLDER / "chat"
LLAMA_SERVER = Path("build/llama.cpp/bin/llama-server")
GGUF_KINDS = {"int8": "Q8_0", "int4": "Q4_0"}
CLIENTS = 8
# llama.cpp is at its fastest with a `top_k`, and its default `min_p` is not 0.
SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 0.9, "min_p": 0, "seed": 0}


class Server:
    """A `Worker` that is reached over HTTP. Each body of a turn comes from a client of its own."""

    def __init__(self, port: int, pid: int) -> None:
        self._port, self._process = port, psutil.Process(pid)
        self._process.suspend()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.resume()

    def turn(self, bodies: list[Any]) -> tuple[int, float]:
        """The tokens that the server read and wrote, and the seconds."""
        self._process.resume()
        began = time.perf_counter()
        answers = send_all(self._port, [request("/v1/chat/completions", x) for x in bodies], len(bodies))
        seconds = time.perf_counter() - began
        self._process.suspend()
        return sum(json.loads(answer)["usage"]["total_tokens"] for _, answer in answers), seconds


@contextmanager
def serving_llama(model: Path) -> Iterator[tuple[int, int]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--port {port} --threads {psutil.cpu_count(logical=False)} --parallel {CLIENTS}"
    options += f" --ctx-size {CLIENTS * 2048} --no-cache-prompt --cache-ram 0"
    command = [LLAMA_SERVER, "--model", model, *options.split()]
    with (FOLDER / f"{model.stem}.log").open("w+") as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while "listening on" not in Path(log.name).read_text():
                if server.poll() is not None:
                    raise SystemExit(f"llama.cpp's server has ended: see {log.name}")
                time.sleep(0.1)
            yield port, server.pid
        finally:
            server.terminate()


def workloads() -> dict[str, list[Any]]:
    def chat(text: str, tokens: int = 64, **options: object) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, **SAMPLING, **options}

    story = "Tell me a long story."
    as_json = {"type": "json_schema", "json_schema": {"name": "story", "schema": SCHEMA}}
    return {
        "first token of 1,000": [chat(" ".join(" ".join(sentences()).split()[:740]), 1)],
        "64 tokens": [chat(story, ignore_eos=True)],
        "with a penalty and `logprobs`": [
            chat(story, ignore_eos=True, frequency_penalty=0.5, logprobs=True, top_logprobs=5)
        ],
        "under a JSON schema": [chat(story, response_format=as_json)],
        f"{CLIENTS} clients": [chat(text, ignore_eos=True) for text in sentences()[:CLIENTS]],
    }


def compare(kind: str, model: Path) -> list[str]:
    """For each workload: blockc's speed as a multiple of llama.cpp's, and both times."""
    bundle, file = FOLDER / kind, FOLDER / f"{GGUF_KINDS[kind]}.gguf"
    run_python("blockc", "compile", FOLDER / "spec.yaml", "-o", bundle, *OPTIONS[kind])
    llama.write_gguf(model, file, GGUF_KINDS[kind])
    cells = []
    with ExitStack() as stack:
        starts = {"blockc": serving(bundle, "--prefix-cache", "0"), "llama.cpp": serving_llama(file)}
        servers = {name: stack.enter_context(Server(*stack.enter_context(x))) for name, x in starts.items()}
        for label, bodies in workloads().items():
            tokens, rounds = race(servers, bodies, seconds=8)
            if tokens["blockc"] != tokens["llama.cpp"]:
                raise SystemExit(f"{label}: the servers did different work, {tokens}")
            times = typical_seconds(rounds)
            ours, theirs = times["blockc"], times["llama.cpp"]
            cells.append(f"{theirs / ours:.2f} ({ours * 1e3:.0f} / {theirs * 1e3:.0f})")
    return cells


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    model = Path(snapshot_download(MODELS["chat"], allow_patterns=["*.json", "model.safetensors"]))
    run_python("blockc", "import", model, "-o", FOLDER / "spec.yaml", "--force")
    table(("SmolLM2, ms", *workloads()), *((kind, *compare(kind, model)) for kind in GGUF_KINDS))


if __name__ == "__main__":
    main()

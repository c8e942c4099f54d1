"""Times the commands, `embed`, `score`, `generate` and the routes, as users call them."""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from huggingface_hub import snapshot_download

import blockc
from benchmarks import results
from benchmarks.clients import request, send_all, serving
from benchmarks.harness import Worker, race, run_python, typical_seconds
from benchmarks.text import paragraphs, sentences

FOLDER = results.FOLDER / "interfaces"
MODELS = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
OPTIONS = {
    "fp32": (),
    "bf16": ("--dtype", "bf16"),
    "int8": ("--quantize", "int8"),
    "int4": ("--quantize", "int4"),
}
KINDS = {"embedder": ("fp32", "bf16", "int8"), "reranker": ("fp32", "bf16", "int8"), "chat": ("fp32", "int4")}
PEERS = {
    "fastembed, fp32": "fastembed",
    "sentence-transformers, fp32": "torch",
    "sentence-transformers on OpenVINO, fp32": "f32",
    "sentence-transformers on OpenVINO, bf16": "bf16",
    "sentence-transformers on OpenVINO, int8": "int8",
}
QUERY = "How does Python find the attribute of a class?"
SCHEMA = {
    "type": "object",
    "properties": {"story": {"type": "string", "minLength": 2000}},
    "required": ["story"],
}


def table(*rows: tuple[object, ...]) -> None:
    head, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    print(head, "| --- |" + " ---: |" * (len(rows[0]) - 1), *body, "", sep="\n", flush=True)


def commands() -> None:
    rows = []
    for name, model in MODELS.items():
        spec, bundle = FOLDER / f"{name}.yaml", FOLDER / f"{name}-fp32"
        times = {"import": run_python("blockc", "import", model, "-o", spec, "--force")}
        for kind in KINDS[name]:
            times[kind] = run_python(
                "blockc", "compile", spec, "-o", FOLDER / f"{name}-{kind}", *OPTIONS[kind]
            )
        times["validate"] = run_python("blockc", "validate", bundle)
        began = time.perf_counter()
        blockc.load(bundle).close()
        times["load"] = time.perf_counter() - began
        columns = "import", *OPTIONS, "validate", "load"
        rows.append((model.partition("/")[2], *(f"{times[x]:.1f}" if x in times else "" for x in columns)))
    table(("seconds", *columns), *rows)


class Peer:
    """A `Worker` whose process has another environment."""

    def __init__(self, name: str, model: str) -> None:
        command = [".venv-optimum/bin/python", "-m", "benchmarks.text_peers", name, model]
        self._process = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._process.stdout.readline()
        self._process.suspend()

    def __enter__(self) -> "Peer":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()

    def turn(self, items: list[Any]) -> tuple[Any, float]:
        self._process.resume()
        print(json.dumps(items), file=self._process.stdin, flush=True)
        found, seconds = json.loads(self._process.stdout.readline())
        self._process.suspend()
        return found, seconds


def start_blockc(bundle: Path) -> Callable[[list[Any]], np.ndarray]:
    engine = blockc.load(bundle)
    return partial(engine.embed if "embedder" in bundle.name else engine.score, truncate=True)


def beside_the_peers(name: str, loads: dict[str, list[Any]]) -> None:
    files = ["*.json", "vocab.txt", "model.safetensors"]
    model = snapshot_download(MODELS[name], allow_patterns=files)
    with ExitStack() as stack:
        ours = {f"blockc, {x}": Worker(partial(start_blockc, FOLDER / f"{name}-{x}")) for x in KINDS[name]}
        workers = {label: stack.enter_context(worker) for label, worker in ours.items()}
        workers |= {label: stack.enter_context(Peer(peer, model)) for label, peer in PEERS.items()}
        times = {}
        for load, items in loads.items():
            outputs, rounds = race(workers, items, seconds=3)
            times[load] = typical_seconds(rounds)
    truth = np.array(outputs["sentence-transformers, fp32"])
    errors = {
        label: np.linalg.norm(found - truth) / np.linalg.norm(truth) for label, found in outputs.items()
    }
    rows = [(x, *(f"{own[x] * 1e3:.3g}" for own in times.values()), f"{errors[x]:.1e}") for x in workers]
    table((f"{name}, ms", *loads, "error"), *rows)
    for kind in KINDS[name]:
        fastest = {load: min(own[x] for x in PEERS if x.endswith(kind)) for load, own in times.items()}
        print(kind, {load: round(fastest[load] / own[f"blockc, {kind}"], 2) for load, own in times.items()})


def compare_routes(title: str, bundle: str, work: dict[str, tuple[Callable[..., object], str, Any]]) -> None:
    """`work` holds a call of the engine, and a route and a body that ask for the same."""
    engine, rows = blockc.load(FOLDER / bundle), []
    with serving(FOLDER / bundle, "--truncate", "--prefix-cache", "0") as (port, _):
        for label, (call, route, body) in work.items():
            rounds, began = [], time.perf_counter()
            while len(rounds) < 8 or time.perf_counter() - began < 1:
                start = time.perf_counter()
                call(engine)
                direct = time.perf_counter() - start
                time.sleep(0.005)  # until the engine's threads stop spinning
                rounds.append((direct, send_all(port, [request(route, body)])[0][0]))
            rows.append(
                (label, *(f"{1e3 * statistics.median(x):.3g}" for x in zip(*rounds[1:], strict=True)))
            )
    table((f"{title}, ms", "Python", "HTTP"), *rows)


def routes() -> None:
    texts = paragraphs()[:64]
    pairs = [(QUERY, text) for text in texts]
    embedding = {
        f"`{route}`, {label}": (lambda x, own=own: x.embed(own, truncate=True), route, {field: own})
        for route, field in (("/embed", "inputs"), ("/v1/embeddings", "input"))
        for label, own in (("a query", [QUERY]), ("64 paragraphs", texts))
    }
    tokenizing = (lambda x: x.tokenize(texts, truncate=True, offsets=True), "/tokenize", {"inputs": texts})
    compare_routes("int8", "embedder-int8", embedding | {"`/tokenize`, 64 paragraphs": tokenizing})
    ranking = {
        f"`{route}`, 64 pairs": (lambda x: x.score(pairs, truncate=True), route, body)
        for route, body in {
            "/rerank": {"query": QUERY, "texts": texts},
            "/v2/rerank": {"query": QUERY, "documents": texts},
            "/predict": {"inputs": pairs},
        }.items()
    }
    compare_routes("int8", "reranker-int8", ranking)

    chat, generating = [{"role": "user", "content": "Tell me a long story."}], {}
    as_json = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    for label, options in {
        "64 tokens": {"ignore_eos": True},
        "with penalties and `logprobs`": {"ignore_eos": True, "frequency_penalty": 0.5, "logprobs": True},
        "under a JSON schema": {"response_format": as_json},
    }.items():
        shared = {"temperature": 1.0, "top_p": 0.9, "seed": 0, **options}
        own = shared | ({"logprobs": 0} if "logprobs" in options else {})
        body = {"messages": chat, "max_tokens": 64, **shared}
        generating[label] = (lambda x, own=own: [*x.stream([chat], 64, **own)], "/v1/chat/completions", body)
    compare_routes("SmolLM2 in int4", "chat-int4", generating)


def second_turns() -> None:
    """Each conversation is new, and its second turn is sent as soon as the first has ended."""
    rows = []
    for kind in KINDS["chat"]:
        engine, times = blockc.load(FOLDER / f"chat-{kind}"), []
        with serving(engine.bundle.path) as (port, _):

            def ask(chat: list[Any], tokens: int, port: int = port) -> tuple[float, Any]:
                body = {"messages": chat, "max_tokens": tokens, "temperature": 0}
                ((seconds, answer),) = send_all(port, [request("/v1/chat/completions", body)])
                return seconds, json.loads(answer)["choices"][0]["message"]

            for start in range(6):
                text = engine.decode(engine.tokenizer.ids("", " ".join(sentences()[50 * start :]))[:970])
                chat = [{"role": "user", "content": text}]
                first = ask(chat, 1)[0]
                chat += [ask(chat, 32)[1], {"role": "user", "content": "Say that more briefly, please."}]
                times.append((first, ask(chat, 1)[0]))
        first, second = (statistics.median(x) for x in zip(*times[1:], strict=True))
        rows.append(
            (f"SmolLM2, {kind}", f"{first * 1e3:.0f}", f"{second * 1e3:.0f}", f"{second / first:.2f}")
        )
    table(("first token after 1,000, ms", "first turn", "second turn", "ratio"), *rows)


PARTS: dict[str, Callable[[], None]] = {
    "commands": commands,
    "embed": lambda: beside_the_peers("embedder", {"a query": [QUERY], "96 paragraphs": paragraphs()[:96]}),
    "score": lambda: beside_the_peers(
        "reranker", {"a pair": [(QUERY, sentences()[0])], "64 pairs": [(QUERY, x) for x in paragraphs()[:64]]}
    ),
    "routes": routes,
    "turns": second_turns,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="`commands` builds.")
    for part in parser.parse_args().parts:
        PARTS[part]()


if __name__ == "__main__":
    main()

"""MiniLM behind `blockc serve`, a sentence a request, beside `engine.run` on the same ones in batches."""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import blockc
from benchmarks.clients import request, send_all, serving
from benchmarks.harness import run_python
from benchmarks.text import sentences

CLIENTS, SENTENCES = 32, 1024
SPEC = Path(__file__).parents[1] / "specs" / "minilm.yaml"
ROUTES = {
    "/v1/embeddings": lambda text: {"input": text, "encoding_format": "base64"},
    "/embed": lambda text: {"inputs": text},
}


def measure(engine: blockc.Engine, port: int, route: str, texts: list[str], rounds: int) -> str:
    batches = [engine.tokenize(texts[start : start + CLIENTS]) for start in range(0, len(texts), CLIENTS)]
    requests, rates = [request(route, ROUTES[route](text)) for text in texts], []
    for _ in range(1 + rounds):
        began = time.perf_counter()
        for batch in batches:
            engine.run(**batch, outputs=["sentence_embedding"])
        alone = time.perf_counter() - began
        time.sleep(0.1)  # until the engine's threads stop spinning
        began = time.perf_counter()
        answers = send_all(port, requests, CLIENTS)
        rates.append((len(texts) / alone, len(texts) / (time.perf_counter() - began)))
    direct, served = (statistics.median(each) for each in zip(*rates[1:], strict=True))
    share = statistics.median(b / a for a, b in rates[1:])
    tokens = sum(batch["attention_mask"].sum() for batch in batches) / len(texts)
    latency = 1e3 * np.median([seconds for seconds, _ in answers])
    return f"| `{route}` | {tokens:.0f} | {direct:.0f} | {served:.0f} | {share:.0%} | {latency:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--bundle", type=Path, help="Default: all-MiniLM-L6-v2 in int8.")
    options = parser.parse_args()
    texts = random.Random(0).choices(sentences(), k=SENTENCES)
    queries = [" ".join(text.split()[:8]) for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        if not (bundle := options.bundle):
            bundle = Path(folder, "minilm")
            run_python("blockc", "compile", SPEC, "--target", "native", "--quantize", "int8", "-o", bundle)
        engine = blockc.load(bundle)
        print("| route | tokens in a text | `Engine.run`, a second | served | share | median latency, ms |")
        print("| --- | ---: | ---: | ---: | ---: | ---: |")
        with serving(bundle) as (port, _):
            for route, own in (("/v1/embeddings", texts), ("/embed", texts), ("/v1/embeddings", queries)):
                print(measure(engine, port, route, own, options.rounds), flush=True)


if __name__ == "__main__":
    main()

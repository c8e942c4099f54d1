"""MiniLM behind `blockc serve`, a sentence a request, beside `engine.run` on the same ones in batches."""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import blockc
from benchmarks.harness import run_python
from benchmarks.text import sentences

CLIENTS, SENTENCES = 32, 512
SPEC = Path(__file__).parents[1] / "specs" / "minilm.yaml"


async def served(port: int, texts: list[str]) -> list[float]:
    """Each request's seconds. The clients are bare sockets, since they share the cores with the server."""
    remaining, times = iter(texts), []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for text in remaining:
            body, began = (
                json.dumps({"input": text, "encoding_format": "base64"}).encode(),
                time.perf_counter(),
            )
            writer.write(
                b"POST /v1/embeddings HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n%b"
                % (len(body), body)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            answer = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
            if not head.startswith(b"HTTP/1.1 200"):
                raise SystemExit(answer)
            times.append(time.perf_counter() - began)
        writer.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--words", type=int, help="Cut each sentence to this many.")
    options = parser.parse_args()
    texts = [
        " ".join(each.split()[: options.words]) for each in random.Random(0).sample(sentences(), SENTENCES)
    ]
    with tempfile.TemporaryDirectory() as folder:
        run_python("blockc", "compile", SPEC, "--target", "native", "-o", bundle := Path(folder, "minilm"))
        engine, command = (
            blockc.load(bundle),
            [sys.executable, "-m", "blockc", "serve", bundle, "--port", "0"],
        )
        batches = [engine.tokenize(texts[start : start + CLIENTS]) for start in range(0, SENTENCES, CLIENTS)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                port, rates, times = int(server.stdout.readline().rpartition(":")[2]), [], []
                for _ in range(1 + options.rounds):
                    began = time.perf_counter()
                    for batch in batches:
                        engine.run(**batch, outputs=["sentence_embedding"])
                    alone = time.perf_counter() - began
                    time.sleep(0.5)  # until the engine's threads stop spinning
                    began = time.perf_counter()
                    times = asyncio.run(served(port, texts))
                    rates.append((SENTENCES / alone, SENTENCES / (time.perf_counter() - began)))
            finally:
                server.terminate()
    direct, behind = (statistics.median(each) for each in zip(*rates[1:], strict=True))
    shares, tokens = [b / a for a, b in rates[1:]], sum(batch["attention_mask"].sum() for batch in batches)
    print(f"{SENTENCES} sentences of {tokens / SENTENCES:.0f} tokens on average, on {engine.device}")
    print(f"engine.run, in batches of {CLIENTS}: {direct:.0f} a second")
    print(f"blockc serve, to {CLIENTS} clients: {behind:.0f} a second")
    print(f"share: {statistics.median(shares):.0%}; the rounds gave {min(shares):.0%} to {max(shares):.0%}")
    print(
        "latency: median {:.0f} ms, 99th percentile {:.0f} ms".format(*np.percentile(times, [50, 99]) * 1e3)
    )


if __name__ == "__main__":
    main()

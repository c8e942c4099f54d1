"""Several replicas of an engine on Ray Serve, on one machine or on a cluster.

    python examples/ray_serve.py build/minilm 2
    curl 127.0.0.1:8000 -d '"A cat sat."'

On a cluster, set RAY_ADDRESS, and give a path at which every node has the bundle.
"""

import signal
import sys
from asyncio import to_thread
from pathlib import Path

import ray
from ray import serve
from starlette.responses import JSONResponse

import blockc

MAX_BYTES = 2**20


@serve.deployment(max_ongoing_requests=32, max_queued_requests=256, ray_actor_options={"num_cpus": 1})
class Embedder:
    def __init__(self, bundle):
        # With a damaged bundle, or on a machine that gives wrong numbers, the replica never starts.
        self.engine = blockc.load(bundle, threads=1)
        self.engine.warm_up()

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0)
    async def embed(self, texts):
        return list(await to_thread(self.engine.embed, texts))

    async def __call__(self, request):
        if not 0 < int(request.headers.get("content-length", 0)) <= MAX_BYTES:
            return JSONResponse({"error": f"send a JSON string of up to {MAX_BYTES} bytes"}, 413)
        try:
            if not isinstance(text := await request.json(), str):
                raise ValueError("send a JSON string")
            await to_thread(self.engine.tokenize, [text])  # so that it cannot fail a whole batch
        except (ValueError, RecursionError) as error:
            return JSONResponse({"error": str(error)}, 400)
        return JSONResponse((await self.embed(text)).tolist())


def start(bundle, replicas=2, port=8000):
    serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
    serve.run(Embedder.options(num_replicas=int(replicas)).bind(str(Path(bundle).resolve())))


if __name__ == "__main__":
    ray.init(include_dashboard=False)
    start(*sys.argv[1:])
    signal.pause()

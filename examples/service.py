"""An engine in a service of your own. It needs only the slim install.

python examples/service.py build/minilm 8000
curl 127.0.0.1:8000 -d '["A cat sat.", "Kittens rest."]'
"""

import json
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import blockc

MAX_BYTES, MAX_TEXTS = 2**20, 256


class Embed(BaseHTTPRequestHandler):
    timeout = 30

    def do_POST(self):
        try:
            if not 0 < (size := int(self.headers.get("Content-Length", 0))) <= MAX_BYTES:
                raise ValueError(f"send a JSON list of texts, of up to {MAX_BYTES} bytes")
            texts = json.loads(self.rfile.read(size))
            if not isinstance(texts, list) or len(texts) > MAX_TEXTS:
                raise ValueError(f"send a list of up to {MAX_TEXTS} texts")
            status, answer = 200, self.server.engine.embed(texts).tolist()
        except (ValueError, RecursionError) as error:  # blockc.InputError is a ValueError
            status, answer = 400, {"error": str(error)}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def main(bundle="build/minilm", port="8000"):
    # Many threads share the one engine, so each call takes a single core.
    with (
        blockc.load(bundle, threads=1) as engine,
        ThreadingHTTPServer(("127.0.0.1", int(port)), Embed) as server,
    ):
        engine.warm_up()
        server.engine, server.daemon_threads = engine, False  # so that closing waits for the answers
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.shutdown).start())
        print(f"Serving at http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])

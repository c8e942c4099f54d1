"""What the server counts, for Prometheus."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, registry=self.registry)
        gauge = partial(Gauge, registry=self.registry)
        histogram = partial(Histogram, registry=self.registry)
        self.ready = gauge("blockc_ready", "1 while the server wants requests.")
        self.requests = counter("blockc_requests", "Requests that have ended.", ["route", "status"])
        self.seconds = histogram(
            "blockc_request_seconds",
            "From a request's headers to the end of its answer.",
            ["route"],
            buckets=[0.001 * 2**power for power in range(18)],
        )
        self.admitted = gauge("blockc_admitted_requests", "Requests that wait or run.")
        self.batch_rows = histogram(
            "blockc_batch_rows", "The rows in each batch or decoding step.", buckets=[2**n for n in range(9)]
        )
        self.generating = gauge("blockc_generating_rows", "Rows that hold a place in a cache.")
        self.input_tokens = counter("blockc_input_tokens", "Real tokens that were read.")
        self.cached_tokens = counter("blockc_cached_tokens", "Input tokens that the prefix cache held.")
        self.prefix_bytes = gauge("blockc_prefix_cache_bytes", "The memory that the prefix cache holds.")
        self.generated_tokens = counter("blockc_generated_tokens", "Tokens that were generated.")

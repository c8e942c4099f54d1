"""What the server counts, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.ready = Gauge("blockc_ready", "1 while the server wants requests.", registry=registry)
        self.requests = Counter(
            "blockc_requests", "Requests that have ended.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "blockc_request_seconds",
            "From a request's headers to the end of its answer.",
            ["route"],
            buckets=[0.001 * 2**power for power in range(18)],
            registry=registry,
        )
        self.admitted = Gauge("blockc_admitted_requests", "Requests that wait or run.", registry=registry)
        self.batch_rows = Histogram(
            "blockc_batch_rows",
            "The rows in each batch or decoding step.",
            buckets=[2**power for power in range(9)],
            registry=registry,
        )
        self.generating = Gauge(
            "blockc_generating_rows", "Rows that hold a place in a cache.", registry=registry
        )
        self.input_tokens = Counter("blockc_input_tokens", "Real tokens that were read.", registry=registry)
        self.generated_tokens = Counter(
            "blockc_generated_tokens", "Tokens that were generated.", registry=registry
        )

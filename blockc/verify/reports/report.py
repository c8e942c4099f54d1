"""What a validation found. `--json` writes exactly these fields."""

from collections.abc import Iterator

from blockc.bundle.manifest import Comparison, Loss, Measure
from blockc.bundle.signature import Record
from blockc.bundle.summary import describe, labelled, quantization_lines
from blockc.errors import Problem, SourceLocation, listing, one_line, printable
from blockc.verify.external.lint import Finding


class ProbeResult(Record):
    name: str
    measure: Measure | None
    """The measure of the probe's worst output. None if the engine refused the probe."""
    fault: str | None


class Run(Record):
    """The probes on one setup of the engine."""

    name: str
    device: str
    precision: str
    passed: bool
    outputs: dict[str, Measure]
    probes: tuple[ProbeResult, ...]
    sublayers: dict[str, Measure]
    """Each stage on its own input, up to the first that fails. Empty where the outputs are enough."""


class Failure(Record):
    cause: str
    probe: str | None = None
    suggests: tuple[str, ...] = ()
    stage: str | None = None
    """The first stage that diverges, such as `layers.3.ffn`."""
    value: str | None = None
    """The graph's value that comes nearest to that stage's result."""
    place: SourceLocation | None = None
    reproducer: str | None = None
    """An `.npz` file of inputs under the spec's names."""
    feed: str | None = None
    """The same inputs as the graph takes them, if that differs."""

    def __str__(self) -> str:
        lines = [str(Problem(one_line(self.cause), place=self.place))]
        lines += [f"     = {one_line(hint)}" for hint in self.suggests]
        if self.reproducer:
            lines.append(f"     = to reproduce it, add --inputs {self.reproducer}")
        if self.feed:
            lines.append(f"     = {self.feed} holds the same under the graph's own names")
        return printable("\n".join(lines))


class Effect(Record):
    """What the engine's error does to a task, on the user's own inputs."""

    output: str
    count: int
    unit: str
    largest_change: float
    top_k: int | None = None
    agreement: float | None = None
    """The share of the reference's best `top_k` that are the engine's too."""
    flips: int | None = None
    """How often the engine's top choice differs from the reference's."""

    def __str__(self) -> str:
        score = {"sentence_embedding": "cosine", "logits": "score"}.get(self.output, "value")
        parts = [f"largest {score} change {self.largest_change:.1e}"]
        if self.agreement is not None:
            parts += [f"top-{self.top_k} agreement {self.agreement:.1%}", f"{self.flips} flips"]
        unit = self.unit.removesuffix("s") if self.count == 1 else self.unit
        return f"{self.output}, on {self.count:,} {unit}: {', '.join(parts)}"


class Sensitivity(Record):
    fault: str
    stage: str | None
    shares: dict[str, float]
    """For each precision that is run, the error as a multiple of its budget."""
    caught_in: tuple[str, ...]

    def __str__(self) -> str:
        shares = ", ".join(f"{share:,.1f} budgets in {name}" for name, share in self.shares.items())
        where = f" in {self.stage}" if self.stage else ""
        return f"{'caught' if self.caught_in else 'MISSED'}: {self.fault}{where} ({shares})"


class Report(Record):
    passed: bool
    subject: str
    spec: str
    precision: str
    target: str | None
    longest: int
    runs: tuple[Run, ...]
    """The runs up to the first that fails."""
    kernels: int
    losses: tuple[Loss, ...]
    failure: Failure | None
    against: Comparison | None
    findings: tuple[Finding, ...]
    limits: tuple[str, ...]
    """What the verdict does not cover."""
    effects: tuple[Effect, ...]
    sensitivity: tuple[Sensitivity, ...]

    @property
    def headline(self) -> str:
        failing = dict.fromkeys(each.kind for each in self.findings if each.fails)
        reason = "" if self.failure or not failing else f", for its findings: {listing(failing)}"
        return f"{'PASSED' if self.passed else 'FAILED'}: {self.subject} against {self.spec}{reason}"

    def summary(self) -> str:
        rows = {
            "check": [line for run in self.runs for line in _run_lines(run)],
            "quantised": list(quantization_lines(self.kernels, self.losses)),
            "against": [f"the spec matches {self.against.subject}"] if self.against else [],
            "your inputs": list(map(str, self.effects)),
            "findings": [line for finding in self.findings for line in finding.lines()],
            "sensitivity": list(map(str, self.sensitivity)),
            "limits": [f"inputs of up to {self.longest:,} tokens were tried", *self.limits],
        }
        text = labelled(self.headline, rows)
        return f"{text}\n\nerror: {self.failure}" if self.failure else text

    def __repr__(self) -> str:
        return self.summary()

    __str__ = __repr__

    def __bool__(self) -> bool:
        return self.passed


def _run_lines(run: Run) -> Iterator[str]:
    yield f"{run.name}, {'passed' if run.passed else 'FAILED'} on {run.device}: {len(run.probes)} probes"
    yield from (f"  {name}: {describe(measure)}" for name, measure in run.outputs.items())
    if failing := [f'"{probe.name}"' for probe in run.probes if probe.fault]:
        yield f"  failing: {listing(failing)}"
    elif run.sublayers:
        yield "  this model amplifies rounding, so each sublayer was also judged on its own input"

"""A bundle in a few lines of text."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from blockc.errors import printable
from blockc.runtime.manifest import CheckResult, Fusion, Manifest, Measure, Provenance


def summarize(manifest: Manifest, path: Path) -> str:
    rows = {
        "target": [f"{manifest.target}, {manifest.dtype}"],
        "parameters": [f"{manifest.parameters:,}, {_origin(manifest.weights)}"],
        "fused": list(_fusions(manifest.fusions)),
        "check": list(_check(manifest.check)) if manifest.check else ["not run"],
        "against": list(_against(manifest)),
        "bundle": [str(path)],
    }
    lines = [
        f"  {'' if at else label:<11} {line}" for label, row in rows.items() for at, line in enumerate(row)
    ]
    return printable("\n".join([f"Compiled {manifest.name}", *lines]))


def _origin(weights: Provenance) -> str:
    if weights.source is None:
        return f"RANDOM weights from seed {weights.seed}: the spec has no `weights.source`"
    revision = f" at {weights.revision[:8]}" if weights.revision else ""
    return f"from {weights.source}{revision}" + (
        f" (layout: {weights.layout['name']})" if weights.layout else ""
    )


def _fusions(fusions: tuple[Fusion, ...]) -> Iterator[str]:
    for pattern in sorted(
        {fusion.pattern for fusion in fusions}, key=lambda name: (name != "attention", name)
    ):
        sites = [fusion for fusion in fusions if fusion.pattern == pattern]
        kernels = Counter(site.kernel for site in sites if site.kernel)
        reasons = dict.fromkeys(reason for site in sites if not site.kernel for reason in site.reasons)
        yield f"{pattern} {kernels.total()}/{len(sites)} ({'; '.join([*kernels, *reasons])})"


def _check(check: CheckResult) -> Iterator[str]:
    yield f"passed on {check.device}: {len(check.probes)} probes, up to {check.longest} tokens"
    yield from _measures(check.outputs)
    if check.sublayers:
        yield "this model amplifies rounding, so each sublayer was judged on its own input too"


def _against(manifest: Manifest) -> Iterator[str]:
    if manifest.against:
        yield f"the spec matches {manifest.against.subject}, on up to {manifest.against.longest} tokens"
        yield from _measures(manifest.against.outputs)
    else:
        yield "the spec only" + (
            "; --against compares it with your own model" if manifest.weights.source else ""
        )
    if manifest.unconfirmed:
        values = ", ".join(f"{key}={value}" for key, value in manifest.unconfirmed.items())
        yield f"not confirmed: {values}"


def _measures(measures: Mapping[str, Measure]) -> Iterator[str]:
    for name, measure in measures.items():
        yield f"{name}: {describe(measure)}"


def describe(measure: Measure) -> str:
    overall, worst = measure.overall, measure.worst_token
    return (
        f"error {overall.error:.1e}, budget {overall.budget:.1e} "
        f"(worst token {worst.error:.1e}, budget {worst.budget:.1e})"
    )

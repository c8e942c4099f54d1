"""A bundle in a few lines of text."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from blockc.bundle.manifest import CheckResult, Fusion, Loss, Manifest, Measure, Provenance
from blockc.devices import CUDA
from blockc.errors import listing, one_line

SAMPLES_ON_THE_HOST = (
    "tokens are chosen on the host, which is slower; to choose them on the GPU, "
    "run `blockc build` where the package `triton` is installed"
)


def summarize(manifest: Manifest, path: Path) -> str:
    target = manifest.target + (f" on {manifest.device}" if manifest.device != manifest.target else "")
    plan = manifest.plan
    shape = manifest.plan_options.optimize_for
    tuned = f", tuned for {shape[0]}x{shape[1]}" if shape else ""
    rows = {
        "target": [
            f"{target}, {manifest.dtype}" + (" with TF32 products" if manifest.tf32 else ""),
            *filter(None, [manifest.passed_over]),
        ],
        "plan": [f"{plan.library}, for {', '.join(plan.architectures)}{tuned}", *plan.notes] if plan else [],
        "parameters": [f"{manifest.parameters:,}, {_origin(manifest.weights)}"],
        "IGNORED": list(manifest.weights.ignored),
        "quantised": list(_quantization(manifest)),
        "lora": [f"{name}, {_origin(origin)}" for name, origin in manifest.weights.lora.items()],
        "text": [f"the tokenizer of {manifest.text.source}"] if manifest.text else [],
        "sampling": [SAMPLES_ON_THE_HOST] if manifest.lacks_sampler else [],
        "fused": list(fusion_lines(manifest.fusions)),
        "check": list(_check(manifest, manifest.check, path)) if manifest.check else ["not run"],
        "experts": list(_coverage(manifest)),
        "against": list(_against(manifest)),
        "bundle": [str(path)],
    }
    return labelled(f"Compiled {manifest.name}", rows)


def labelled(title: str, rows: Mapping[str, Sequence[str]]) -> str:
    """A line break in a name is escaped too, so that it cannot pose as a line of the summary."""
    lines = [
        f"  {'' if at else label:<11} {line}" for label, row in rows.items() for at, line in enumerate(row)
    ]
    return "\n".join(map(one_line, [title, *lines]))


def _quantization(manifest: Manifest) -> Iterator[str]:
    if done := manifest.quantization:
        what = f"weights, and {done.activations} activations" if done.rounds_activations else "weights only"
        yield f"{len(done.matrices)} matrices: {done.kind} {what}; calibrated on {done.calibration}"
        for reason in dict.fromkeys(done.wide.values()):
            names = (name for name, why in done.wide.items() if why == reason)
            yield f"kept wide, {reason}: {listing(names, 3)}"


def quantization_lines(kernels: int, losses: Sequence[Loss]) -> Iterator[str]:
    if kernels:
        yield f"kernels: {kernels} products match exact arithmetic on their own input"
    yield from (
        f"loss on {each.inputs}: {each.measure} {each.value:.3g}, bound {each.bound:g}" for each in losses
    )


def _origin(weights: Provenance) -> str:
    if weights.source is None:
        return f"RANDOM weights from seed {weights.seed}: the spec has no `weights.source`"
    revision = f" at {weights.revision[:8]}" if weights.revision else ""
    return f"from {weights.source}{revision}" + (
        f" (layout: {weights.layout['name']})" if weights.layout else ""
    )


def fusion_lines(fusions: tuple[Fusion, ...]) -> Iterator[str]:
    for pattern in sorted(
        {fusion.pattern for fusion in fusions}, key=lambda name: (name != "attention", name)
    ):
        sites = [fusion for fusion in fusions if fusion.pattern == pattern]
        kernels = Counter(site.kernel for site in sites if site.kernel)
        notes = dict.fromkeys(site.note for site in sites if site.note)
        reasons = dict.fromkeys(reason for site in sites if not site.kernel for reason in site.reasons)
        yield f"{pattern} {kernels.total()}/{len(sites)} ({'; '.join([*kernels, *notes, *reasons])})"


def _check(manifest: Manifest, check: CheckResult, path: Path) -> Iterator[str]:
    verdict = "passed" if check.engine_has_run else "the graph passed"
    yield f"{verdict} on {check.device}: {len(check.probes)} probes, up to {check.longest} tokens"
    yield from _measures(check.outputs)
    if "logits" in check.steps:
        yield f"logits, decoded on a cache: {describe(check.steps['logits'])}"
    for name, measure in check.structure.items():
        how = "structure, with no activation rounded" if check.kernels else "with the same nodes in fp32"
        yield f"{name}, {how}: {describe(measure)}"
    if check.measured_on:
        yield f"measured at compile time, on {check.measured_on}; `blockc validate` checks this engine:"
    if full := check.full_length:
        for name, measure in full.outputs.items():
            yield f"{name}, at the end of a row of {full.tokens:,} tokens: {describe(measure)}"
    yield from quantization_lines(check.kernels, check.losses)
    if agreement := check.agreement:
        yield (
            f"against fp32, on {agreement.tokens:,} tokens of {agreement.inputs}: "
            f"top-1 agreement {agreement.top_1:.1%}, KL divergence {agreement.divergence:.1e}"
        )
    if check.sublayers:
        yield "this model amplifies rounding, so each sublayer was also judged on its own input, on the CPU"
    if manifest.tf32 and not check.engine_has_run:
        yield "TF32 was not simulated: on a GPU, the engine is held to its wider budget"
    if not check.engine_has_run:
        yield f"{not_run(manifest)}: {check.why_not_run}"
        yield f"on the serving machine, run `blockc build {shlex.quote(str(path))}`"


def not_run(manifest: Manifest) -> str:
    return "THE ENGINE HAS NOT RUN" + (" ON A GPU" if manifest.device == CUDA else "")


def _coverage(manifest: Manifest) -> Iterator[str]:
    if manifest.routers and manifest.check:
        total = sum(router.experts for router in manifest.routers)
        missed = manifest.check.unreached_experts
        yield f"the probes reached {total - len(missed)} of {total}" + (
            f"; NOT CHECKED: {listing(missed, 4)}" if missed else ""
        )


def _against(manifest: Manifest) -> Iterator[str]:
    if manifest.against:
        yield f"the spec matches {manifest.against.subject}, on up to {manifest.against.longest} tokens"
        yield from _measures(manifest.against.outputs)
    elif proof := manifest.proof:
        some = (
            f", with its first {proof.layers} layers" if proof.layers < len(manifest.spec["layers"]) else ""
        )
        adapted = ", before any adapter" if manifest.weights.lora else ""
        yield f"the spec matched {proof.subject} at import, on up to {proof.tokens} tokens{some}{adapted}"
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

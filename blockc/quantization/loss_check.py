"""How far a quantised engine is from the unquantised reference, and which stages cause it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from blockc.bundle.manifest import Loss
from blockc.dtypes import FP8
from blockc.errors import CheckError
from blockc.runtime.engine import Engine
from blockc.spec import Spec, SpecFile
from blockc.verify.comparison import place_of
from blockc.verify.divergence import compare_predictions, relative_error, small_batches
from blockc.verify.reference_runner import Reference
from blockc.verify.rows import Probe, rows_of

_DIVERGENCES = {"int8": 0.05, FP8: 0.05, "int4": 0.5}
_DISTANCES = {"int8": 0.15, FP8: 0.15, "int4": 0.6}
_BLAMED = 3


def default_bound(spec: Spec, kind: str) -> float:
    return (_DIVERGENCES if spec.generates else _DISTANCES)[kind]


def check_loss(
    engine: Engine,
    file: SpecFile,
    original: Reference,
    quantized: Reference,
    held_out: Mapping[str, Sequence[Probe]],
) -> Iterator[Loss]:
    """The loss on each set of inputs. Raises `CheckError` past the bundle's bound."""
    manifest = engine.bundle.manifest
    quantization = manifest.quantization
    assert quantization
    for inputs, probes in held_out.items():
        if original.spec.generates:
            measure, value = "KL divergence", compare_predictions(engine, original, probes).divergence
        else:
            measure, value = "relative error", relative_error(engine, original, probes)
        if not value <= quantization.most_loss:
            worst = _stage_losses(original, quantized, small_batches(probes)[0], manifest.graph_precision)[
                :_BLAMED
            ]
            stages = ", ".join(f"`{name}` ({share:.1%})" for name, share in worst)
            raise CheckError(
                f"{quantization.kind} loses too much: on {inputs}, the {measure} is {value:.3g}, "
                f"and the bound is {quantization.most_loss:g}. Most is lost in {stages}",
                f"add --keep-wide {worst[0][0]}, give --calibration like your inputs, or raise --max-loss",
                place_of(file, worst[0][0]),
            )
        yield Loss(inputs=inputs, measure=measure, value=value, bound=quantization.most_loss)


def _stage_losses(
    original: Reference, quantized: Reference, probes: Sequence[Probe], precision: str
) -> list[tuple[str, float]]:
    """Each stage's loss on its unquantised input, the worst first."""
    losses: dict[str, float] = {}
    for stage, (_, states, truth) in zip(quantized.stages(), original.walk(rows_of(probes)), strict=True):
        found = stage.simulate(states, precision)
        name = next(name for name in (stage.stream, "logits", "last_hidden_state") if name in found)
        # A table is quantised only as the head that it is tied to.
        blamed = "head" if stage.name.endswith("embeddings") else stage.name
        losses[blamed] = max(losses.get(blamed, 0), _distance(found[name], truth[name]))
    return sorted(losses.items(), key=lambda pair: -pair[1])


def _distance(found: list[np.ndarray], truth: list[np.ndarray]) -> float:
    """Token by token, so that a few huge ones, such as a decoder's first, do not hide the others."""
    ours, theirs = np.concatenate(truth), np.concatenate(found)
    sizes = np.maximum(np.linalg.norm(ours, axis=1), 1e-30)
    return float(np.mean(np.linalg.norm(theirs - ours, axis=1) / sizes))

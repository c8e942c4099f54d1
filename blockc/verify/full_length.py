"""One row as long as the limits allow, on a GPU. Only its last tokens are compared: they read all others."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np
import torch

from blockc.bundle.folder import Bundle
from blockc.bundle.manifest import FullLength
from blockc.bundle.signature import ADAPTER_IDS, EXPERT_IDS, MEMORY, SEQUENCE
from blockc.bundle.summary import describe
from blockc.errors import CheckError, MachineError, is_lack_of_memory
from blockc.progress import Progress
from blockc.runtime.budget import folded
from blockc.runtime.decoder import Decoder
from blockc.runtime.engine import Engine
from blockc.runtime.loading import start_engine
from blockc.spec import Spec
from blockc.verify.input_generator import InputGenerator
from blockc.verify.probes import flops_of_a_row, holds_all_scores
from blockc.verify.reference_runner import Reference, Values, answer
from blockc.verify.routing import choices
from blockc.verify.rows import Probe, rows_of
from blockc.verify.tolerance import measure

COMPARED_TOKENS = 256
_SINGLE_STEPS = 8
# About a minute on an H100 in fp32. Most GPUs are 30 or more times slower in float64.
_MAX_FLOPS = {torch.float32: 4e15, torch.float64: 1e14}
_LIVE_TENSORS = 8
"""How many copies of a stage's widest tensor the reference may hold, its rounding included."""


def exact_type(precision: str) -> torch.dtype:
    """fp32 is exact beside any coarser engine, and its attention needs no memory for all pairs of tokens."""
    return torch.float64 if precision == "fp32" else torch.float32


def reachable_length(spec: Spec, dtype: torch.dtype, spare_bytes: int) -> int:
    """The longest row, up to the limit, that the reference can compute on a GPU."""
    layers = spec.layers
    widest = max(spec.width, *(layer.ffn.hidden for layer in layers))
    heads = max(layer.attention.heads for layer in layers)
    has_scores = dtype == torch.float64 or holds_all_scores(spec) or any(x.attention.mask for x in layers)
    has_mask = any(x.attention.window or x.attention.sparse for x in layers)
    per_pair = heads if has_scores else int(has_mask)

    def is_too_long(length: int) -> bool:
        needed = _LIVE_TENSORS * dtype.itemsize * length * max(widest, per_pair * length)
        return needed > spare_bytes or flops_of_a_row(spec, length) > _MAX_FLOPS[dtype]

    return bisect_left(range(1, spec.limits.sequence + 1), True, key=is_too_long)


def check_full_length(
    bundle: Bundle, reference: Reference, spare_bytes: int, longest: int, progress: Progress
) -> FullLength | None:
    """Raises `CheckError` if the engine is wrong. None if no row longer than the `longest` probe fits."""
    manifest = bundle.manifest
    spec = reference.spec
    dtype = exact_type(manifest.precision)
    length = reachable_length(spec, dtype, spare_bytes)
    memory = reachable_length(spec.encoder, dtype, spare_bytes) if spec.encoder else length
    while length > longest:
        generator = InputGenerator(manifest.signature, seed=5)
        probe = generator.make("full length", ["1" * length], memories=["1" * memory])[0]
        try:
            return _check_row(start_engine(bundle), reference, probe, progress)
        except (MachineError, RuntimeError) as error:
            if not is_lack_of_memory(error):
                raise
        # The length was an estimate, and other programs may use the GPU too.
        length //= 2
        memory = max(1, memory // 2)
    return None


def _check_row(engine: Engine, reference: Reference, probe: Probe, progress: Progress) -> FullLength:
    """It closes the engine, to make room for the reference."""
    manifest = engine.bundle.manifest
    precision = manifest.precision
    tokens = probe.real.shape[1]
    progress("Running one row of full length", 0, 1)
    with engine:
        found = _last_tokens(engine, probe)
    chosen = choices(found.pop(EXPERT_IDS, []), manifest.routers)
    rows = rows_of([probe])
    exact = replace(reference, exact_type=exact_type(precision))
    answers = answer(exact, rows, [precision], progress, chosen, last_tokens=COMPARED_TOKENS)
    outputs = measure(found, answers, rows, precision)
    # Only the overall error is judged. One row has too few tokens to estimate the worst token's noise.
    for name, result in outputs.items():
        if not result.overall.passed:
            raise CheckError(
                f"at the end of a row of {tokens:,} tokens, the engine's `{name}` "
                f"differs from the reference: {describe(result)}",
                "lower `limits.sequence`, or use another --dtype or --target",
            )
    return FullLength(tokens=tokens, outputs=outputs)


def _last_tokens(engine: Engine, probe: Probe) -> Values:
    """The per-token outputs there, and the experts of every token."""
    names = [name for name, spec in engine.signature.outputs.items() if spec.per_token]
    if isinstance(model := engine.model, Decoder):
        found = _decoded(model, probe, names)
    else:
        found = {name: x[0] for name, x in model.run(probe.inputs, names).items()}
    return {name: [x if name == EXPERT_IDS else folded(x[-COMPARED_TOKENS:])] for name, x in found.items()}


def _decoded(decoder: Decoder, probe: Probe, names: list[str]) -> dict[str, np.ndarray]:
    """The last few tokens go in singly, as in generation. Earlier results are dropped as they come."""
    signature = probe.signature
    (ids,) = probe.inputs[signature.mains[SEQUENCE]]
    sources = list(probe.inputs[signature.mains[MEMORY]]) if MEMORY in signature.mains else []
    cache = decoder.new_cache(len(ids), probe.inputs.get(ADAPTER_IDS, np.zeros(1, np.int64)), sources)
    found: dict[str, np.ndarray] = {}
    for piece in np.split(ids, range(-_SINGLE_STEPS, 0)):
        for _, results in cache.feed([piece], everywhere=True):
            for name in names:
                so_far = np.concatenate([found.get(name, results[name][:0]), results[name]])
                found[name] = so_far if name == EXPERT_IDS else so_far[-COMPARED_TOKENS:]
    return found

"""Resolves `positions`: what is added to the embeddings, and what each layer rotates by."""

import operator

from blockc.spec import model, schema
from blockc.spec.frequencies import make_rope, slow_and_fast
from blockc.spec.kinds import fits_its_kind
from blockc.spec.model import ScalingKind
from blockc.spec.refusals import Refuse

_MAX_ROTATED = 4096


def added_positions(
    spec: schema.SpecSection | schema.EncoderSection, width: int, refuse: Refuse
) -> model.LearnedPositions | model.RopeFrequencies | None:
    written = spec.positions
    if not (written and written.kind is model.PositionKind.ROTARY):
        for entry, changes in enumerate(spec.overrides):
            if changes.positions.model_fields_set:
                cause = "only rotary positions can differ between layers"
                refuse(("overrides", entry, "positions"), cause, "remove it")
    if not (written and fits_its_kind(written, ("positions",), refuse)):
        return None
    if written.kind is model.PositionKind.SINUSOIDAL:
        if width % 2:
            refuse(("positions", "kind"), "sines and cosines come in pairs", "use an even `width`")
        return make_rope(width, written.base, written.pairs or model.Pairs.INTERLEAVED)
    if written.size and written.offset >= written.size:
        refuse(("positions", "offset"), "it leaves no row of the table", "lower it")
    return model.LearnedPositions(written.size, written.offset, written.resize) if written.size else None


def rotary_positions(
    written: schema.PositionsSection | None, head_size: int, limits: model.Limits, refuse: Refuse
) -> model.RopeFrequencies | None:
    if not (written and written.kind is model.PositionKind.ROTARY):
        return None
    size = int(head_size * written.fraction)
    if size % 2 or not 0 < size <= _MAX_ROTATED:
        cause = f"it would rotate {size} channels of a head of {head_size}"
        refuse(("positions", "fraction"), cause, f"make that an even number from 2 to {_MAX_ROTATED}")
        return None
    if written.scaling and not _check_scaling(written.scaling, size, limits, refuse):
        return None
    return make_rope(size, written.base, written.pairs or model.Pairs.HALVES, written.scaling)


def _check_scaling(scaling: schema.ScalingSection, size: int, limits: model.Limits, refuse: Refuse) -> bool:
    key = ("positions", "scaling")
    original = scaling.original or 1
    if not fits_its_kind(scaling, key, refuse):
        return False
    if scaling.kind in (ScalingKind.DYNAMIC, ScalingKind.LONGROPE) and limits.sequence > original:
        cause = (
            f"beyond {original} tokens, `{scaling.kind}` changes its frequencies with the longest row "
            "of a batch, so rows would affect each other"
        )
        refuse((*key, "kind"), cause, f"set `limits.sequence` to {original} or less")
    elif scaling.short is not None and len(scaling.short) != size // 2:
        refuse((*key, "short"), f"it has {len(scaling.short)} items", f"give {size // 2}, one per pair")
    elif scaling.kind in (ScalingKind.LLAMA3, ScalingKind.YARN) and operator.ge(*slow_and_fast(scaling)):
        refuse((*key, "slow"), "it must be below `fast`", "swap or correct the two")
    else:
        return True
    return False

"""Which keys each `kind` of a section needs and takes. A key that would have no effect is an error."""

from collections.abc import Iterator

from blockc.spec import schema
from blockc.spec.model import HeadKind, PositionKind, ScalingKind

# Required keys, then optional ones.
_KEYS: dict[str, tuple[str, str]] = {
    PositionKind.LEARNED: ("size", "offset"),
    PositionKind.SINUSOIDAL: ("", "base pairs"),
    PositionKind.ROTARY: ("", "base pairs fraction scaling"),
    PositionKind.ALIBI: ("", ""),
    ScalingKind.LINEAR: ("factor", ""),
    ScalingKind.LLAMA3: ("factor original", "slow fast"),
    ScalingKind.YARN: ("factor original", "slow fast truncate magnitude"),
    ScalingKind.DYNAMIC: ("original", ""),
    ScalingKind.LONGROPE: ("factor original short", "magnitude"),
    HeadKind.POOLING: ("", "pool dense normalize"),
    HeadKind.SEQUENCE_CLASSIFICATION: ("labels pool", "dense bias score"),
    HeadKind.TOKEN_CLASSIFICATION: ("labels", "dense bias"),
    HeadKind.LANGUAGE_MODEL: ("", "dense bias tied softcap stop"),
}


def misfits(section: schema.Section) -> Iterator[tuple[str, str, str]]:
    """The key, the cause and the remedy for each key that is missing or out of place."""
    given = {name: value for name, value in section if name in section.model_fields_set and value is not None}
    kind = given.pop("kind")
    required, optional = (names.split() for names in _KEYS[kind])
    for name in required:
        if name not in given:
            yield name, f"it is required with `kind: {kind}`", f"add `{name}:` beside `kind`"
    for name in given:
        if name not in required + optional:
            yield name, f"it has no effect with `kind: {kind}`", "remove it, or change `kind`"

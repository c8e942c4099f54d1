"""Which keys each `kind` of a section needs and takes. A key that would have no effect is an error."""

from blockc.spec import schema
from blockc.spec.document import Key
from blockc.spec.model import HeadKind, PositionKind, ScalingKind
from blockc.spec.refusals import Refuse

_AROUND_POOLING = "end_token include_prompt input_norm"
_FOR_A_VOCABULARY = "scale dense bias tied softcap"
# Required keys, then optional ones.
_KEYS: dict[str, tuple[str, str]] = {
    PositionKind.LEARNED: ("size", "offset resize"),
    PositionKind.SINUSOIDAL: ("", "base pairs"),
    PositionKind.ROTARY: ("", "base pairs fraction scaling"),
    PositionKind.ALIBI: ("", ""),
    ScalingKind.LINEAR: ("factor", ""),
    ScalingKind.LLAMA3: ("factor original", "slow fast"),
    ScalingKind.YARN: ("factor original", "slow fast truncate magnitude"),
    ScalingKind.DYNAMIC: ("original", ""),
    ScalingKind.LONGROPE: ("factor original short", "magnitude"),
    HeadKind.POOLING: ("", f"pool {_AROUND_POOLING} dense normalize dimensions"),
    HeadKind.SEQUENCE_CLASSIFICATION: ("labels pool", f"{_AROUND_POOLING} dense bias score"),
    HeadKind.TOKEN_CLASSIFICATION: ("labels", "dense bias"),
    HeadKind.QUESTION_ANSWERING: ("", "dense bias"),
    HeadKind.LANGUAGE_MODEL: ("", f"{_FOR_A_VOCABULARY} stop"),
    HeadKind.MASKED_LANGUAGE_MODEL: ("", _FOR_A_VOCABULARY),
    HeadKind.SPLADE: ("", _FOR_A_VOCABULARY),
    HeadKind.YES_NO: ("yes_token", f"{_FOR_A_VOCABULARY} no_token score"),
}


def fits_its_kind(section: schema.Section, key: Key, refuse: Refuse) -> bool:
    given = {name: value for name, value in section if name in section.model_fields_set and value is not None}
    kind = given.pop("kind")
    required, optional = (names.split() for names in _KEYS[kind])
    missing = [name for name in required if name not in given]
    surplus = [name for name in given if name not in required + optional]
    for name in missing:
        refuse((*key, name), f"it is required with `kind: {kind}`", f"add `{name}:` beside `kind`")
    for name in surplus:
        refuse((*key, name), f"it has no effect with `kind: {kind}`", "remove it, or change `kind`")
    return not (missing or surplus)

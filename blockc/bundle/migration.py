"""Reads the manifest of a format 3 bundle. Formats 1 and 2 lack only fields that have defaults.

No other file changes: the manifest gains entries that describe the graphs and plans as they are.
"""

import json

from blockc.backends import backend_of
from blockc.bundle import signature as names
from blockc.bundle.folder import ENTRY_GRAPHS, EXPORT_GRAPHS, PLANS
from blockc.bundle.manifest import FORMAT_VERSION, Decoding, Manifest, Ownership, Quantization
from blockc.bundle.signature import (
    BATCH,
    DECODE,
    ENCODE,
    FORWARD,
    MEMORY,
    SEQUENCE,
    Entry,
    Signature,
    TensorSpec,
)

Specs = dict[str, TensorSpec]

_RENAMED = {"codes": "qweight", "offsets": "zero_points", "has_offsets": "has_zero_points"}
_DECODE_INPUTS = {
    names.TOKENS: (BATCH, SEQUENCE),
    names.READ: (names.READS,),
    **dict.fromkeys([names.PAST_LENGTHS, names.MEMORY_LENGTHS, names.ADAPTER_IDS], (BATCH,)),
}


class _Decoding3(Decoding):
    encoder_inputs: tuple[str, ...]


class _Format3(Ownership):
    """The fields that the migration reads."""

    target: str
    device: str | None = None
    signature: Signature
    decoding: _Decoding3 | None = None
    quantization: Quantization | None = None


def migrated(content: bytes) -> Manifest:
    old = _Format3.model_validate_json(content)
    signature = old.signature
    exports = {FORWARD: _entry(FORWARD, EXPORT_GRAPHS, signature.inputs, signature.outputs)}
    if old.decoding:
        entries = _decoder_entries(old.decoding, signature)
    elif ENTRY_GRAPHS[FORWARD] in old.files:
        entries = {FORWARD: _packed_forward(signature)}
    else:
        entries = exports
    fields = json.loads(content)
    for matrix in fields["quantization"]["matrices"].values() if old.quantization else ():
        for part in ("tensors", "format"):
            matrix[part] = {_RENAMED.get(name, name): value for name, value in matrix[part].items()}
    changes = {
        "format_version": FORMAT_VERSION,
        "device": old.device or backend_of(old.target).devices[0],
        "entries": entries,
        "exports": exports,
        "head_alone": None,  # only `reading.onnx` could give it, and no entry runs that graph
    }
    return Manifest.model_validate(fields | changes)


def _packed_forward(signature: Signature) -> Entry:
    """Format 3's `packed.onnx` takes a token layout, but takes its other inputs with their padding."""
    inputs = {name: spec for name, spec in signature.inputs.items() if name not in signature.masks.values()}
    for axis in {SEQUENCE, *signature.masks}:
        inputs |= _layout(axis)
    outputs = {
        name: _floats(names.token_axis(SEQUENCE), spec.shape[-1]) if spec.per_token else spec
        for name, spec in signature.outputs.items()
    }
    return _entry(FORWARD, ENTRY_GRAPHS, inputs, outputs)


def _decoder_entries(decoding: _Decoding3, signature: Signature) -> dict[str, Entry]:
    inputs = {name: _ids(*shape) for name, shape in _DECODE_INPUTS.items() if name in decoding.inputs}
    inputs |= {state.past: _floats(*state.shape) for state in decoding.states}
    outputs = {name: _floats(names.READS, spec.shape[-1]) for name, spec in signature.outputs.items()}
    outputs |= {str(state.present): _floats(*state.shape) for state in decoding.states}
    decode = {DECODE: _entry(DECODE, ENTRY_GRAPHS, inputs, outputs)}
    if not decoding.memories:
        return decode
    inputs = {
        name: x for name, x in (signature.inputs | _layout(MEMORY)).items() if name in decoding.encoder_inputs
    }
    axes = [names.token_axis(MEMORY)] if inputs.keys() & _layout(MEMORY) else [BATCH, MEMORY]
    outputs = {x.past: _floats(*axes, int(x.shape[1]) * int(x.shape[3])) for x in decoding.memories}
    return {ENCODE: _entry(ENCODE, EXPORT_GRAPHS, inputs, outputs)} | decode


def _entry(name: str, graphs: dict[str, str], inputs: Specs, outputs: Specs) -> Entry:
    return Entry(graph=graphs[name], plan=PLANS[name], inputs=inputs, outputs=outputs)


def _layout(axis: str) -> Specs:
    return {name: _ids(size) for name, size in names.layout_inputs(axis).items()}


def _ids(*shape: int | str) -> TensorSpec:
    return TensorSpec(dtype="int64", shape=shape)


def _floats(*shape: int | str) -> TensorSpec:
    return TensorSpec(dtype="float32", shape=shape)

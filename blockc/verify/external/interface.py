"""What each input and output of a graph is, in the spec's terms."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from blockc.bundle.signature import EXPERT_IDS, MASK, SEQUENCE, Signature
from blockc.errors import InputError, Problem, listing, suggest
from blockc.verify.external.file import fed_inputs, nodes
from blockc.verify.external.precision import HALVES

Names = Mapping[str, str] | Iterable[str]
"""From a graph's names to their roles: `{"ids": "input_ids"}` or `["ids=input_ids"]`."""

POSITIONS = "position_ids"
CACHE_POSITIONS = "cache_position"
USES_CACHE = "use_cache_branch"
CAUSAL_MASK = "causal_mask"
CACHE, IGNORE, SEQUENCE_FIRST = "cache", "ignore", "sequence_first"
FORMS = {
    "real": "1 for a real token",
    "padding": "1 or True for padding",
    "additive": "0 for a real token and very negative for padding",
    "lengths": "each row's number of real tokens",
}
SIDES = ("right", "left", "anywhere")

_INPUTS = {
    "input_mask": MASK,
    "segment_ids": "token_type_ids",
    "inputs_embeds": "hidden_states",
    **dict.fromkeys(["key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask"], f"{MASK}:padding"),
    **dict.fromkeys(["memory_key_padding_mask", "encoder_key_padding_mask"], f"encoder_{MASK}:padding"),
    "past_key_values.*": f"{CACHE}:present.*",
    "past_*": f"{CACHE}:present_*",
}
_OUTPUTS = {"token_embeddings": "last_hidden_state", "sentence_embeddings": "sentence_embedding"}


@dataclass(frozen=True)
class Port:
    name: str
    dtype: np.dtype
    """The dtype to feed. Half precision is upcast to fp32."""
    shape: tuple[int | None, ...]
    """Batch first, with None for a size that may vary."""
    options: tuple[str, ...] = ()
    is_fp16: bool = False

    @property
    def form(self) -> str:
        usual = "additive" if self.dtype.kind == "f" and len(self.shape) > 2 else "real"
        return next((each for each in self.options if each in FORMS), usual)

    def size(self, axis: int) -> int | None:
        return self.shape[axis] if axis < len(self.shape) else None


@dataclass(frozen=True)
class Interface:
    inputs: dict[str, Port]
    """By role."""
    outputs: dict[str, Port]
    caches: list[tuple[Port, str]]
    """Each cache input, with the output that becomes its next value."""
    ignored: list[str]
    signature: Signature
    """The spec's signature, with only the outputs that the graph has."""
    continues_batches: bool
    """Whether several rows can take several new tokens on a cache. `GroupQueryAttention` refuses that."""
    is_last_only: bool = False
    """Whether the graph gives logits for the last token alone."""

    def with_form(self, role: str, form: str) -> "Interface":
        port = self.inputs[role]
        return replace(self, inputs=self.inputs | {role: replace(port, options=(form, *port.options))})


def infer_interface(model: ir.Model, signature: Signature, names: Names) -> Interface:
    """Raises `InputError` unless every input can be fed, and every output is compared or ignored."""
    inputs, outputs = ({str(x.name): x for x in each} for each in (fed_inputs(model), model.graph.outputs))
    given = _parse_map(names)
    for pattern in given:
        if all(_lookup({pattern: ""}, name) is None for name in inputs | outputs):
            remedy = suggest(pattern, [*inputs, *outputs])
            raise InputError(f"--map names `{pattern}`, which is no input or output of the graph", remedy)
    known = [*signature.inputs, POSITIONS, CACHE_POSITIONS, USES_CACHE, CAUSAL_MASK]
    roles = _roles(inputs, given, _INPUTS, known, CACHE)
    mains = list(signature.mains.values()) or ["pixel_values"]
    _guess(roles, inputs, signature, [name for name in mains if name not in _assigned(roles)])
    caches = [
        (_port(inputs[name], ()), role.partition(":")[2])
        for name, role in roles.items()
        if _role(role) == CACHE
    ]
    presents = {present for _, present in caches}
    others = {name: value for name, value in outputs.items() if name not in presents}
    results = _roles(others, given, _OUTPUTS, list(signature.outputs), IGNORE)
    if not _assigned(results) & signature.outputs.keys():
        _guess(results, others, signature, [name for name in signature.outputs if name != EXPERT_IDS])

    problems = [
        Problem(
            f"blockc cannot tell what the graph's input `{name}` is",
            f"say so with --map '{name}=ROLE', with one of: {listing(known, 20)}. "
            f"For a mask add its form, such as `{MASK}:padding` if True marks padding",
        )
        for name in inputs
        if name not in roles
    ]
    problems += [
        Problem(f"no input of the graph is the spec's `{name}`", f"name it with --map 'NAME={name}'")
        for name in mains
        if name not in _assigned(roles)
    ]
    for port, present in caches:
        if present not in outputs:
            remedy = f"pair them with --map '{port.name}={CACHE}:OUTPUT'"
            problems.append(Problem(f"the cache `{port.name}` has no output `{present}`", remedy))
    if len(presents) < len(caches):
        problems.append(Problem("two caches are paired with one output", "give each its own with --map"))
    if unknown := [name for name in others if name not in results]:
        problems.append(
            Problem(
                f"the spec has nothing to compare with the graph's output `{'`, `'.join(unknown[:6])}`",
                f"name it with --map '{unknown[0]}=ROLE', with one of: {listing(signature.outputs)}; "
                f"add its `head` to the spec; or leave it unchecked with --map '{unknown[0]}={IGNORE}'",
            )
        )
    elif not _assigned(results) - {IGNORE, EXPERT_IDS}:
        problems.append(Problem("no output of the graph is left to compare", "ignore fewer of them"))
    if problems:
        raise InputError(problems)
    compared = _ports(results, outputs, IGNORE)
    kept = {name: spec for name, spec in signature.outputs.items() if name in compared}
    interface = Interface(
        _ports(roles, inputs, CACHE),
        compared,
        caches,
        [name for name, role in results.items() if role == IGNORE],
        signature.model_copy(update={"outputs": kept}),
        all(node.op_type != "GroupQueryAttention" for node in nodes(model)),
    )
    _require_shapes(interface)
    return interface


def _parse_map(names: Names) -> dict[str, str]:
    if isinstance(names, Mapping):
        return dict(names)
    pairs = [each.rpartition("=") for each in ([names] if isinstance(names, str) else names)]
    if wrong := ["".join(pair) for pair in pairs if not all(pair)]:
        raise InputError(f"--map {wrong[0]} is not NAME=ROLE", "for example, --map ids=input_ids")
    return {name.strip(): role.strip() for name, _, role in pairs}


def _lookup(rules: Mapping[str, str], name: str) -> str | None:
    """The role that the rules give a name. A `*` matches any text, which replaces the `*` in the role."""
    if name in rules:
        return rules[name]
    for pattern, role in rules.items():
        if "*" in pattern and (match := re.fullmatch(re.escape(pattern).replace(r"\*", "(.*)", 1), name)):
            return role.replace("*", match[1])
    return None


def _role(text: str) -> str:
    return text.partition(":")[0]


def _assigned(roles: Mapping[str, str]) -> set[str]:
    return set(map(_role, roles.values()))


def _roles(
    names: Iterable[str], given: Mapping[str, str], usual: Mapping[str, str], known: list[str], shared: str
) -> dict[str, str]:
    """Each name's role, from --map or else by convention. Several names may have the role `shared`."""
    allowed = [*known, shared]
    roles = {}
    for name in names:
        role = _lookup(given, name)
        # A wildcard meant for inputs may match an output too, and the reverse.
        if role is not None and (name in given or _role(role) not in {CACHE, IGNORE} - {shared}):
            if _role(role) not in allowed:
                cause = f"--map gives `{name}` the role `{role}`, which it cannot have"
                raise InputError(cause, suggest(_role(role), allowed))
            roles[name] = role
        elif (role := name if name in known else _lookup(usual, name)) and _role(role) in allowed:
            roles[name] = role
    return roles


def _guess(
    roles: dict[str, str], values: Mapping[str, ir.Value], signature: Signature, wanted: list[str]
) -> None:
    """Gives each role to the only tensor of its kind and shape. A wrong guess would fail the comparison."""
    for role in reversed(wanted):
        spec = (signature.inputs | signature.outputs)[role]
        ports = {name: _port(value, ()) for name, value in values.items()}
        fitting = [
            name
            for name, port in ports.items()
            if name not in roles
            and (port.dtype.kind == "f") == (spec.dtype == "float32")
            and len(port.shape) == len(spec.shape)
            and (isinstance(spec.shape[-1], str) or port.shape[-1] in (None, spec.shape[-1]))
        ]
        if len(fitting) == 1:
            roles[fitting[0]] = role


def _port(value: ir.Value, options: tuple[str, ...]) -> Port:
    if not isinstance(value.type, ir.TensorType) or value.dtype is None or value.dtype.is_string():
        raise InputError(f"the graph's `{value.name}` is not a tensor of numbers", "export the model alone")
    shape = [size if isinstance(size, int) and size > 0 else None for size in value.shape or ()]
    if SEQUENCE_FIRST in options:
        shape[:2] = shape[1::-1]
    dtype = np.dtype(np.float32) if value.dtype in HALVES else value.dtype.numpy()
    return Port(str(value.name), dtype, tuple(shape), options, value.dtype is ir.DataType.FLOAT16)


def _ports(roles: Mapping[str, str], values: Mapping[str, ir.Value], skipped: str) -> dict[str, Port]:
    ports: dict[str, Port] = {}
    for name, text in roles.items():
        role, *options = text.split(":")
        if role == skipped:
            continue
        if role in ports:
            cause = f"both `{ports[role].name}` and `{name}` are taken for `{role}`"
            raise InputError(cause, "tell them apart with --map")
        forms = [*FORMS, *SIDES] if role.endswith(MASK) else [*FORMS][:3] if role == CAUSAL_MASK else []
        allowed = [*forms, SEQUENCE_FIRST]
        if wrong := [each for each in options if each not in allowed]:
            raise InputError(f"`{role}` has no option `{wrong[0]}`", suggest(wrong[0], allowed))
        ports[role] = _port(values[name], tuple(options))
    return ports


def _fits(shape: tuple[int | None, ...], wanted: tuple[int | str, ...]) -> bool:
    return len(shape) == len(wanted) and all(
        size in (None, own) or isinstance(own, str) for size, own in zip(shape, wanted, strict=True)
    )


def _require_shapes(interface: Interface) -> None:
    signature = interface.signature
    for role, port in (interface.inputs | interface.outputs).items():
        spec = (signature.inputs | signature.outputs).get(role)
        if spec and role == "logits" and len(port.shape) == 2:  # perhaps the last token's alone
            spec = spec.model_copy(update={"shape": (spec.shape[0], spec.shape[-1])})
        if role in signature.masks.values():
            if (len(port.shape) == 1) != (port.form == "lengths") or len(port.shape) > 4:
                remedy = f"if it holds each row's length, write --map '{port.name}={role}:lengths'"
                raise InputError(f"the mask `{port.name}` has {len(port.shape)} axes", remedy)
        elif spec and port.shape and not _fits(port.shape, spec.shape):
            shape = ", ".join(str(size or "any") for size in port.shape)
            wanted = ", ".join(map(str, spec.shape))
            raise InputError(
                f"the graph's `{port.name}` is [{shape}], and the spec's `{role}` is [{wanted}]",
                "check that the spec describes this model and its head, or correct the role with --map",
            )
    for port, _ in interface.caches:
        if len(port.shape) not in (4, 5) or port.shape[-2] or SEQUENCE not in signature.masks:
            raise InputError(
                f"the cache `{port.name}` is not [batch, heads, any length, head size]",
                "export the graph with a cache that grows, or with none",
            )

"""Reads `response_format`, and refuses a schema that is too large or that no answer could finish."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any
from urllib.parse import unquote

from blockc.errors import InputError

MAX_SCHEMA_BYTES, MAX_REFERENCES = 2**16, 128
_FORMS = 'write {"type": "json_object"}, or {"type": "json_schema", "json_schema": {"schema": {...}}}'


def schema_of(response_format: object, max_characters: int) -> str | None:
    """The schema as JSON, or None for plain text. `max_characters` bounds what the model could write."""
    if isinstance(response_format, Mapping):
        response_format = {key: value for key, value in response_format.items() if value is not None}
    match response_format:
        case None:
            return None
        case {"type": "text", **unknown} if not unknown:
            return None
        case {"type": "json_object", **unknown} if not unknown:
            schema: object = {"type": "object"}
        # The second form is text-generation-inference's, which huggingface_hub sends.
        case {"type": "json_schema", "json_schema": {"schema": schema}, **unknown} | {
            "type": "json_object",
            "value": schema,
            **unknown,
        } if not unknown:
            pass
        case _:
            raise InputError("`response_format` has none of the known forms", _FORMS)
    if not isinstance(schema, dict):
        raise InputError("the schema in `response_format` is no JSON object", _FORMS)
    try:
        text = json.dumps(schema, allow_nan=False, separators=(",", ":"))
        if len(text) > MAX_SCHEMA_BYTES:
            cause = f"the schema has {len(text):,} bytes, and the most is {MAX_SCHEMA_BYTES:,}"
            raise InputError(cause, "remove its descriptions, which the model never sees")
        _require_an_end(json.loads(text, parse_int=_exact_integer), max_characters)
    except InputError:
        raise
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"the schema in `response_format` is malformed: {error}", "correct it") from None
    return text


def _exact_integer(digits: str) -> int:
    """llguidance holds numbers as floats, and would write a neighbour of a larger one."""
    if abs(int(digits)) >= 2**53:
        raise InputError(
            f"the schema has the number {digits[:30]}, which is beyond 2^53", "use a string for it"
        )
    return int(digits)


def _require_an_end(root: dict[str, Any], max_characters: int) -> None:
    """llguidance takes a definition that requires itself, and would then nest it for ever."""
    targets = {reference: _resolved(root, reference) for reference in {"#", *_references(root)}}
    if len(targets) - 1 > MAX_REFERENCES:
        cause = f"the schema refers to {len(targets) - 1} definitions, and the most is {MAX_REFERENCES}"
        raise InputError(cause, "simplify it")
    lengths = dict.fromkeys(targets, math.inf)
    while lengths != (shorter := {name: _shortest(schema, lengths) for name, schema in targets.items()}):
        lengths = shorter
    for name, length in sorted(lengths.items()):
        if length == math.inf:
            cause = (
                f"the schema is endless: `{name}` has no value, or none that does not hold another like it"
            )
            raise InputError(cause, "make the recursive property optional, or allow null there")
    if lengths["#"] > max_characters:
        cause = f"the schema's shortest value has over {lengths['#']:,.0f} characters, which no answer holds"
        raise InputError(cause, "lower `minItems` or `minLength`")


def _references(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(reference := value.get("$ref"), str):
            yield reference
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _references(item)


def _resolved(root: dict[str, Any], reference: str) -> Any:
    def child(parent: Any, step: str) -> Any:
        key = step.replace("~1", "/").replace("~0", "~")
        return parent[int(key) if isinstance(parent, list) else key]

    document, *steps = unquote(reference).split("/")
    try:
        return reduce(child, steps, {"#": root}[document])
    except LookupError:
        cause = f"the schema's `$ref` {reference!r} is no place in the schema"
        raise InputError(cause, "point it at a definition, as in `#/$defs/Name`") from None


def _shortest(schema: Any, references: dict[str, float]) -> float:
    """A lower bound on the characters of a value, given those of the referenced schemas."""
    if not isinstance(schema, dict):
        return math.inf if schema is False else 1

    def of(part: Any) -> float:
        return _shortest(part, references)

    def of_type(name: str) -> float:
        if name == "object":
            properties = schema.get("properties", {})
            other = 1 if "patternProperties" in schema else of(schema.get("additionalProperties"))
            required = [
                of(properties[x]) if x in properties else other for x in set(schema.get("required", ()))
            ]
            if not required and schema.get("minProperties"):
                return min([other, *map(of, properties.values())])
            return sum(required)
        if name == "array" and (count := schema.get("minItems", 0)) > 0:
            first = schema.get("prefixItems", [])[: int(count)]
            others = (count - len(first)) * of(schema.get("items")) if count > len(first) else 0
            return float(sum(map(of, first)) + others)
        return float(schema.get("minLength", 0)) if name == "string" else 0

    parts = (x for x in (schema, *schema.get("allOf", ())) if isinstance(x, dict))
    types = next((part["type"] for part in parts if "type" in part), "any")
    bounds = [1, min(map(of_type, [types] if isinstance(types, str) else set(types)), default=0)]
    bounds += map(of, schema.get("allOf", ()))
    bounds += [min(map(of, schema[key]), default=0) for key in ("anyOf", "oneOf") if key in schema]
    bounds += [references[schema["$ref"]]] if "$ref" in schema else []
    return max(bounds)

"""Seeded JSON schemas whose values are short enough for a model with random weights to finish."""

from functools import reduce


def random_schema(draw, depth=3):
    """`draw` is a `random.Random`."""
    definitions = {}

    def scalar():
        low = draw.randint(-50, 50)
        return draw.choice(
            [
                {"type": "boolean"},
                {"type": ["null", "boolean"]},
                {"type": "integer", "minimum": low, "maximum": low + draw.randint(0, 900)},
                {"type": "integer", "exclusiveMinimum": low, "maximum": low + 60, "multipleOf": 7},
                {"type": "string", "minLength": draw.randint(0, 2), "maxLength": draw.randint(2, 6)},
                {"type": "string", "pattern": "^[a-f]{2}-[0-9]{1,3}$"},
                {"type": "string", "format": "date"},
                {"enum": ["naïve", 'a "b"', "猫", 1.5, None]},
                {"const": {"x": [1, "</s>"]}},
            ]
        )

    def schema(depth):
        kind = (
            draw.choice(["scalar", "object", "object", "array", "tuple", "anyOf", "$ref"])
            if depth
            else "scalar"
        )
        if kind == "scalar":
            return scalar()
        parts = [schema(depth - 1) for _ in range(draw.randint(1, 3))]
        if kind == "object":
            properties = dict(zip(draw.sample(["id", "é", "a b", "type", "$ref"], 3), parts, strict=False))
            required = [name for name in properties if draw.random() < 0.7]
            return {
                "type": kind,
                "properties": properties,
                "required": required,
                "additionalProperties": False,
            }
        if kind == "array":
            return {"type": kind, "items": parts[0], "minItems": draw.randint(0, 2), "maxItems": 3}
        if kind == "tuple":
            return {"type": "array", "prefixItems": parts, "items": False}
        if kind == "anyOf":
            return {kind: parts}
        definitions[name := f"D{len(definitions)}"] = parts[0]
        return {kind: f"#/$defs/{name}"}

    return schema(depth) | {"$defs": definitions}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}


_NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}, "required": ["next"]}
_CHAIN = {str(at): {"type": "array", "items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(200)} | {
    "200": {}
}
_DEEP = {
    str(at): reduce(lambda x, _: {"items": x}, range(30), {"$ref": f"#/$defs/{at + 1}"}) for at in range(126)
}
_DEEP["126"] = {}
BAD_SCHEMAS = [
    ({"$ref": "#"}, "endless"),
    ({"$defs": {"node": _NODE}, "anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]}, "endless"),
    ({"type": "array", "items": {"$ref": "#"}, "minItems": 1}, "endless"),
    ({"allOf": [{"$ref": "#"}, {"type": "object"}]}, "endless"),
    ({"type": "array", "minItems": 10**9}, "no answer holds"),
    ({"type": "string", "minLength": 10**400}, "beyond"),
    ({"enum": [1, 2**53 + 1]}, "beyond"),
    ({"type": "object", "minProperties": 1, "additionalProperties": {"$ref": "#"}}, "endless"),
    ({"required": ["a"], "properties": {"a": {"$ref": "#"}}, "allOf": [{"type": "object"}]}, "endless"),
    ({"anyOf": [{"type": "array", "items": {"$ref": "#"}, "minItems": 1}, False]}, "endless"),
    ({"$defs": _DEEP, "$ref": "#/$defs/0"}, "too deeply"),
    ({"type": "object", "patternProperties": {f"^a{at}x": {} for at in range(1500)}}, "to compile"),
    ({"$ref": "https://example.com/schema.json"}, "no place in the schema"),
    ({"$ref": "#/$defs/missing"}, "no place in the schema"),
    ({"$defs": _CHAIN, "$ref": "#/$defs/0"}, "definitions"),
    ({"enum": list(range(20000))}, "bytes"),
    ({"type": "text"}, "text"),
    ({"type": "object", "required": 5}, "malformed"),
    ({"type": "array", "uniqueItems": True}, "uniqueItems"),
    ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
    ({"type": "string", "pattern": "(a"}, "cannot be used"),
    ({"type": "integer", "minimum": 3, "maximum": 2}, "cannot be used"),
    ([], "no JSON object"),
]

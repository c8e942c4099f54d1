"""YAML to a frozen, resolved Spec."""

from blockc.spec.file import Settings, SpecFile, parse_spec, read_spec
from blockc.spec.model import Spec
from blockc.spec.parameters import parameter_count, parameter_shapes
from blockc.spec.schema import json_schema

__all__ = [
    "Settings",
    "Spec",
    "SpecFile",
    "json_schema",
    "parameter_count",
    "parameter_shapes",
    "parse_spec",
    "read_spec",
]

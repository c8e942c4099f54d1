"""Family files: how to recognise a kind of model, and how its config.json becomes a spec.

A value that starts with `=` is a Jinja expression, which runs in a sandbox.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from blockc.errors import InputError, Problem, listing
from blockc.frontend.importer import conventions
from blockc.frontend.importer.lacking import without_a_family
from blockc.frontend.weights.layout import FAMILIES, find_base
from blockc.sandbox import BoundedSandbox, time_limit
from blockc.spec.document import Node, read_document
from blockc.spec.model import HeadKind
from blockc.spec.schema import FamilySection
from blockc.spec.schema.sources import ContainerSection
from blockc.spec.validation import validate

_ENVIRONMENT = BoundedSandbox(undefined=jinja2.StrictUndefined)


@dataclass(frozen=True)
class Family:
    path: Path
    root: Node
    """The file, merged over the family that it extends."""
    written: FamilySection

    def container(self, config: Mapping[str, Any]) -> ContainerSection | None:
        return self.written.found_in.get(str(config.get("model_type")))

    def own_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """The config that this family's model would have by itself, if the checkpoint holds more."""
        if (container := self.container(config)) is None:
            return config
        own = config
        if name := container.config:
            # CLIP's first configs hold each tower twice, and the second form wins.
            own = config.get(f"{name}_dict") or config.get(name) or {}
            if not isinstance(own, dict):
                raise InputError(f"`{name}` in config.json is no JSON object", "repair it, or fetch it again")
        inherited = ("architectures", *conventions.REQUIRED, *container.inherits)
        own = {**own, **{key: config[key] for key in inherited if config.get(key) is not None}}
        if kind := self.written.classes.get(container.head or "none"):
            own["architectures"] = [kind]
        return own | {"model_type": self.written.model_type[0]}

    def settings(self, config: Mapping[str, Any], ignored: list[str]) -> dict[str, Any]:
        """The values that expressions may use. Raises for each setting that is not modelled."""
        written = self.written
        config = {written.aliases.get(key, key): value for key, value in config.items()}
        allowed = conventions.REQUIRED | self.part("require", {})
        problems = []
        for key, value in config.items():
            if key in written.config or value is None:
                continue
            # --ignore may waive `auto_map`, since custom code may do what the family does.
            # The other requirements are known to matter.
            waived = ignored if key not in allowed or key == "auto_map" else []
            if any(fnmatchcase(key, pattern) for pattern in (*written.harmless, *waived)):
                continue
            stated = f"{conventions.quoted(key, value)} in config.json"
            if key in allowed and value not in allowed[key]:
                values = " or ".join(map(json.dumps, allowed[key])) or "a model without it"
                problems.append(Problem(f"{stated} is not modelled", f"blockc computes only {values}"))
            elif key not in allowed and not conventions.is_harmless(key):
                cause = (
                    f"{stated} is unknown to the family `{self.path.stem}`, and may change the mathematics"
                )
                problems.append(Problem(cause, f"if it has no effect on the outputs, pass --ignore {key}"))
        if problems:
            raise InputError(problems)
        return {key: config.get(key, default) for key, default in self.part("config", {}).items()}

    def variables(self, layer: int, settings: Mapping[str, Any]) -> dict[str, Any]:
        variables = {**settings, "layer": layer}
        for name in self.written.let:
            variables[name] = self.part(f"let.{name}", variables)
        return variables

    def spec_for(self, layer: int, settings: Mapping[str, Any]) -> Any:
        """The spec as it would be if all layers were like `layer`."""
        spec = self.part("spec", self.variables(layer, settings))
        if not isinstance(spec.get("block"), dict):
            raise InputError("`spec.block` is required", "add it, or `extends`", self.root.locate(("spec",)))
        return spec

    def part(self, key: str, variables: Mapping[str, Any]) -> Any:
        """A section of the file, with its expressions evaluated. A missing section is empty."""
        node = self.root.find(tuple(key.split(".")))
        return _evaluate(node, variables) if node else {}

    @property
    def model_types(self) -> list[str]:
        return list(dict.fromkeys([*self.written.model_type, *self.written.found_in]))

    @property
    def heads(self) -> list[HeadKind]:
        return [kind for kind, section in self.written.heads.items() if section is not None]


def shipped_families() -> list[Family]:
    return [read_family(path) for path in sorted(FAMILIES.glob("*.yaml"))]


def choose_family(config: Mapping[str, Any], named: str | os.PathLike[str] | None, embeds: bool) -> Family:
    """`named` is a family file or a shipped family. `embeds` says that the model is to make embeddings."""
    if not isinstance(model_type := config.get("model_type"), str):
        remedy = "add it; or name the checkpoint file, to get a draft"
        raise InputError("config.json states no `model_type`", remedy)
    if named is not None:
        shipped = FAMILIES / f"{named}.yaml"
        family = read_family(shipped if shipped in FAMILIES.iterdir() else Path(named))
        if model_type not in family.model_types:
            known = listing(family.model_types)
            cause = f"config.json has the `model_type` `{model_type}`, and {named} is for {known}"
            raise InputError(cause, "choose another family, or add it to your file's `model_type`")
        return family
    families = shipped_families()
    found = [family for family in families if model_type in family.model_types]
    if not found:
        raise without_a_family(config, [name for family in families for name in family.written.model_type])
    if len(found) > 1:
        stated = config.get("architectures") or []
        own = [family for family in found if model_type in family.written.model_type]
        by_class = [family for family in own if any(x in stated for x in family.written.classes.values())]
        # Of an encoder-decoder, only the encoder makes embeddings.
        found = (
            by_class or [family for family in own if ("encoder" in family.written.spec) != embeds] or found
        )
    if len(found) > 1:
        options = " or ".join(f"--family {family.path.stem}" for family in found)
        raise InputError(f"a `{model_type}` checkpoint holds several models", f"import each with {options}")
    return found[0]


def read_family(path: Path, depth: int = 0) -> Family:
    problems: list[Problem] = []
    root = read_document(path, problems)
    written = validate(root, FamilySection, problems)
    if problems or not written:
        raise InputError(problems)
    if written.extends is None:
        return Family(path, root, written)
    base = read_family(find_base(written.extends, path.parent, root.locate(("extends",)), depth), depth + 1)
    inherited = base.root
    for key in ("examples", "found_in", "classes"):
        inherited = inherited.assign((key,), None)
    root = _merged(inherited, root)
    merged = FamilySection.model_validate(root.data())
    harmless = base.written.harmless + written.harmless
    return Family(path, root, merged.model_copy(update={"harmless": harmless}))


def _merged(base: Node, changes: Node) -> Node:
    if not (isinstance(base.value, dict) and isinstance(changes.value, dict)):
        return changes
    merged = {name: _merged(base.value.get(name, node), node) for name, node in changes.value.items()}
    return Node(base.value | merged, changes.place)


def _evaluate(node: Node, variables: Mapping[str, Any]) -> Any:
    if isinstance(node.value, dict):
        return {name: _evaluate(child, variables) for name, child in node.value.items()}
    if isinstance(node.value, list):
        return [_evaluate(child, variables) for child in node.value]
    if node.value is None or not node.value.startswith("="):
        return _literal(node.value)
    try:
        with time_limit():
            value = _compiled(node.value[1:])({**conventions.FUNCTIONS, **variables})
        return json.loads(json.dumps(value, default=_not_data))
    except InputError:
        raise
    except Exception as error:  # an expression may raise anything
        remedy = "check the expression, and the settings of config.json that it reads"
        raise InputError(f"this expression fails: {error}", remedy, node.place) from None


def _not_data(value: object) -> None:
    str(value)  # an undefined name raises its own error here
    raise TypeError(f"its result is a {type(value).__name__}")


@cache
def _compiled(expression: str) -> jinja2.environment.TemplateExpression:
    return _ENVIRONMENT.compile_expression(expression, undefined_to_none=False)


def _literal(text: str | None) -> Any:
    """The scalar, with the type that JSON would give it."""
    try:
        return None if text is None else json.loads(text)
    except ValueError:
        return text

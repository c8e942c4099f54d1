"""LoRA adapters, as peft saves them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockc.errors import InputError, Problem, listing
from blockc.frontend.hub.repository import find_repository
from blockc.frontend.weights.binding import Binding
from blockc.frontend.weights.checkpoint import read_checkpoint
from blockc.frontend.weights.sources import Source
from blockc.frontend.weights.tensors import Merged, Scaled, Stored, Transposed, Weight, WithRows
from blockc.spec import Spec, parameter_shapes
from blockc.spec.parameters import is_table, lora_names, ties

Updates = dict[str, tuple[Weight, Weight]]
"""For each module that an adapter changes, its down and up matrices. The up matrix includes the scale."""

CONFIG = "adapter_config.json"
_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_|)([AB])(?:\.weight)?")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
# With `bias: all` or a resized table, peft saves a retrained tensor twice more, under its wrapper's names.
_WRAPPED = re.compile(r"\.(modules_to_save|original_module)\.(bias|weight)$")
# Settings that the tensors imply, that are read below, or that matter only in training.
_KNOWN = """
    alpha_pattern auto_mapping base_model_name_or_path bias eva_config exclude_modules
    fan_in_fan_out inference_mode layers_pattern layers_to_transform lora_alpha lora_dropout megatron_core
    modules_to_save peft_version qalora_group_size r rank_pattern revision target_modules task_type use_rslora
    trainable_token_indices
"""
# Other ways to initialise an adapter also change the base weights.
_ACCEPTED: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


@dataclass(frozen=True)
class Adapter:
    source: Source
    factors: Updates
    """Keyed by the checkpoint's module names."""
    retrained: dict[str, Stored]
    """Whole tensors that were trained with the adapter, such as a classifier."""
    token_rows: dict[str, tuple[tuple[int, ...], Stored]]
    """For each table, the ids whose rows were trained with the adapter, and those rows."""

    def replacements(self, spec: Spec, binding: Binding) -> dict[str, Weight]:
        """The parameters that the adapter replaces. Of a tied pair, peft replaces only the named tensor."""
        shapes = parameter_shapes(spec)
        changed: dict[str, Weight] = {}
        unused = set(self.retrained)
        for slot in dict.fromkeys(binding.slots.values()):
            if name := next((name for name in slot.names(binding.layout) if name in self.retrained), None):
                unused.discard(name)
                if isinstance(parts := slot.read(name, self.retrained[name], spec, shapes), str):
                    raise InputError(f"in the adapter, {parts}", "check `head.labels` and `embeddings.vocab`")
                for part, weight in parts.items():
                    if part not in binding.weights or not weight.load().equal(binding.weights[part].load()):
                        changed[part] = weight
        tables = {x: slot.parameters for slot in binding.slots.values() for x in slot.names(binding.layout)}
        for name, (ids, rows) in self.token_rows.items():
            if name not in tables:
                unused.add(name)
                continue
            tied = [alias for alias, original in ties(spec).items() if original in tables[name]]
            for part in (*tables[name], *tied):
                table = changed.get(part) or binding.weights[part]
                if rows.shape != (len(ids), table.shape[1]) or not all(0 <= x < table.shape[0] for x in ids):
                    cause = f"the adapter's trainable tokens do not fit `{name}`"
                    raise InputError(cause, "check `embeddings.vocab`")
                changed[part] = WithRows(table, ids, rows)
        if unused:
            cause = f"the adapter brings {listing(sorted(unused))}, which this spec does not use"
            remedy = "give the adapter's folder to `blockc import`, which writes a spec with its head"
            raise InputError(cause, remedy)
        return changed

    def updates(self, spec: Spec, binding: Binding) -> Updates:
        """The factors, keyed by the spec's module names."""
        shapes = parameter_shapes(spec)
        updates: Updates = {}
        unused = set(self.factors)
        for slot in dict.fromkeys(binding.slots.values()):
            modules = [name.removesuffix(".weight") for name in slot.names(binding.layout)]
            module = next((name for name in modules if name in self.factors), None)
            if module is None or slot.expert is not None:
                continue
            unused.discard(module)
            down, up = self.factors[module]
            wanted = slot.shape(shapes)
            if (up.shape[0], down.shape[1]) != wanted:
                cause = f"`{module}` is {list(wanted)}, and in the adapter {[up.shape[0], down.shape[1]]}"
                raise InputError(cause, "use the weights that it was trained on")
            for name, rows in slot.split(up, spec, shapes).items():
                if binding.slots[name] == slot:
                    updates[name.removesuffix(".weight")] = down, rows
        if unused:
            cause = f"the adapter changes {listing(sorted(unused))}, which this spec and layout do not have"
            raise InputError(cause, "use the weights that it was trained on, with the same head")
        return updates


def read_adapter(source: str, revision: str | None, folder: Path) -> Adapter:
    repository = find_repository(source, revision, folder)
    if not (config := repository.json(CONFIG)):
        remedy = "give a folder that peft's `save_pretrained` wrote"
        raise InputError(f"{repository.name} has no {CONFIG}", remedy)
    _require_plain(config)
    files = Source(repository, _FILES)
    pairs: dict[tuple[str, str], dict[str, Stored]] = {}
    retrained, token_rows = {}, {}
    for stored_name, tensor in read_checkpoint(files, None).items():
        name = stored_name.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if match := _FACTOR.fullmatch(name):
            pairs.setdefault((match[1], match[2]), {})[match[3]] = tensor
        elif name.endswith(_TOKEN_ROWS):
            module = name.removesuffix(_TOKEN_ROWS)
            token_rows[f"{module}.weight"] = _trainable_ids(config, module), tensor
        elif not _WRAPPED.search(name):
            retrained[name.replace(".token_adapter.", ".")] = tensor
    factors = Updates()
    for (module, is_embedding), pair in pairs.items():
        a, b = pair.get("A"), pair.get("B")
        if not (a and b and len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] > 0):
            cause = f"`{module}` in {next(iter(files.files))} is not a pair of matrices with a rank in common"
            raise InputError(cause, "save the adapter again; only those of linear layers and tables are read")
        scaled = Scaled(b, _scale(config, module, a.shape[0]))
        factors[module] = (Transposed(scaled), Transposed(a)) if is_embedding else (a, scaled)
    if not factors:
        raise InputError(f"{next(iter(files.files))} holds no LoRA matrices", "save the adapter again")
    return Adapter(files, factors, retrained, token_rows)


def _trainable_ids(config: Mapping[str, Any], module: str) -> tuple[int, ...]:
    ids = config.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((each for name, each in ids.items() if module.endswith(name)), None)
    if not (isinstance(ids, list) and all(type(each) is int for each in ids)):
        cause = f"{CONFIG} gives no `trainable_token_indices` for `{module}`"
        raise InputError(cause, "save the adapter again")
    return tuple(ids)


def _require_plain(config: Mapping[str, Any]) -> None:
    remedy = "merge the adapter with peft's `merge_and_unload`, and compile that model"
    if problems := [
        Problem(f"`{key}: {json.dumps(value)[:80]}` in {CONFIG} is not modelled", remedy)
        for key, value in config.items()
        if value and key not in _KNOWN.split() and value not in _ACCEPTED.get(key, [])
    ]:
        raise InputError(problems)


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    try:
        own = (config.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in own if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = float(next(matching, config["lora_alpha"]))
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise InputError(f"{CONFIG} gives no usable alpha: {error!r}", "save the adapter again") from None
    return float(alpha / (rank**0.5 if config.get("use_rslora") else rank))


def merged(parameters: Mapping[str, Weight], updates: Updates) -> dict[str, Weight]:
    result = dict(parameters)
    for module, (down, up) in updates.items():
        result[f"{module}.weight"] = Merged(parameters[f"{module}.weight"], up, down)
    return result


def unmerged(updates: Updates, number: int) -> dict[str, Weight]:
    """The extra parameters of the switchable adapter with this number."""
    if fixed := [
        module for module in updates if is_table(module) or re.search(r"\.experts\.|\.router", module)
    ]:
        cause = f"a switchable adapter cannot change tables, experts or routers, such as `{fixed[0]}`"
        raise InputError(cause, "use `mode: merged`, and compile an engine for each adapter")
    return {
        name: factor
        for module, factors in updates.items()
        for name, factor in zip(lora_names(module, number), factors, strict=True)
    }

"""What a bare checkpoint holds: its modules, inside and outside the layers, and its saved settings."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from blockc.errors import InputError, listing
from blockc.frontend.weights.pickled import saved_numbers
from blockc.frontend.weights.sources import Source
from blockc.frontend.weights.tensors import Stored

_NUMBERED = re.compile(r"((?:.*?\.)??)(\d+)\.(.+)")
_FREQUENCIES = r"(inv_freq|freqs(_\w+)?|(cos|sin)(_cached)?)$"
_SETTINGS = {
    "heads": r"n(um)?_?(attention_)?heads?",
    "eps": r"(layer_|rms_)?norm_eps(ilon)?",
    "base": r"(rope|rotary)_(theta|base)",
    "sequence": r"block_size|max_seq(uence)?_len(gth)?|context_length|max_position_embeddings",
}


@dataclass(frozen=True)
class Module:
    name: str
    """The name within its layer, or the full name of a module outside the layers."""
    shape: tuple[int, ...]
    """The weight's shape, without axes of size 1 that are only there to broadcast."""
    weight: str
    bias: str | None
    """`weight` and `bias` are full tensor names, with `{i}` for the layer."""


def matching(modules: Iterable[Module], pattern: str = "", wanted: bool = True) -> list[Module]:
    return [module for module in modules if bool(re.search(pattern, module.name, re.IGNORECASE)) == wanted]


def only(modules: Iterable[Module], pattern: str = "", wanted: bool = True) -> Module | None:
    found = matching(modules, pattern, wanted)
    return found[0] if len(found) == 1 else None


class Inventory:
    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        self.tensors = tensors
        buffers = [name for name, tensor in tensors.items() if _is_a_buffer(name, tensor)]
        self.buffers = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in buffers))
        learned = {name: tensor for name, tensor in tensors.items() if name not in buffers}
        self.quantized = [name for name, tensor in learned.items() if not tensor.is_float]
        shapes = {name: _shape(tensor.shape) for name, tensor in learned.items() if tensor.is_float}
        numbered = [match for name in shapes if (match := _NUMBERED.fullmatch(name))]
        if not numbered:
            raise InputError(
                f"no numbered layers stand among the tensors {listing(tensors, 6)}",
                "write the spec by hand, and map the names in `weights.layout`",
            )
        stack = Counter(match[1] for match in numbered).most_common(1)[0][0]
        numbered = [match for match in numbered if match[1] == stack]
        self.layers = max(int(match[2]) for match in numbered) + 1
        last = {match[3]: shapes[match[0]] for match in numbered if int(match[2]) == self.layers - 1}
        outside = shapes.keys() - {match[0] for match in numbered}
        self.inner = _modules(last, f"{stack}{{i}}.")
        self.outer = _modules({name: shape for name, shape in shapes.items() if name in outside}, "")
        """A module leaves `inner` or `outer` once it has its place in the spec."""
        sizes = Counter(size for module in self.inner if len(module.shape) < 3 for size in module.shape)
        self.width = max(sizes, key=sizes.__getitem__, default=1)

    def vectors(self, modules: list[Module]) -> list[Module]:
        """The modules that may be norms."""
        return [each for each in modules if each.shape == (self.width,) and not each.name.endswith("bias")]


def saved_settings(source: Source) -> dict[str, float]:
    """From the checkpoint itself, and from Llama's params.json. A setting with two values is left out."""
    numbers = [pair for path in source.files if path.suffix != ".safetensors" for pair in saved_numbers(path)]
    numbers += [
        pair for pair in source.repository.json("params.json").items() if type(pair[1]) in (int, float)
    ]
    found = {
        setting: {value for name, value in numbers if re.fullmatch(pattern, name) and 0 < value < 2**53}
        for setting, pattern in _SETTINGS.items()
    }
    return {setting: values.pop() for setting, values in found.items() if len(values) == 1}


def _shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    is_kernel = len(shape) == 4 and shape[0] > 1
    return shape if is_kernel or len(shape) == 2 else tuple(size for size in shape if size > 1)


def _modules(shapes: Mapping[str, tuple[int, ...]], prefix: str) -> list[Module]:
    """Each weight with its bias."""
    biases = {
        name: bias
        for name in shapes
        for ours, theirs in (("weight", "bias"), ("gamma", "beta"))
        if name.endswith(ours) and (bias := name.removesuffix(ours) + theirs) in shapes
    }
    return [
        Module(re.sub(r"[._](weight|gamma)$", "", name), shape, prefix + name, bias and prefix + bias)
        for name, shape in shapes.items()
        if name not in biases.values()
        for bias in [biases.get(name)]
    ]


def _is_a_buffer(name: str, tensor: Stored) -> bool:
    """Indices, rotary frequencies and causal masks, none of which is learned."""
    if tensor.is_index or re.search(rf"(^|[._]){_FREQUENCIES}", name):
        return True
    if tensor.dtype == "uint8":
        return bool((tensor.read() <= 1).all())
    is_square = len(shape := _shape(tensor.shape)) == 2 and shape[0] == shape[1] > 1
    if not (tensor.is_float and is_square) or name.endswith("weight"):
        return False
    values = tensor.read().reshape(shape)
    is_seen = torch.ones(shape, dtype=torch.bool).tril()
    below, above = values[1, 0], values[0, 1]
    return bool(below != above) and values.equal(below.where(is_seen, above))

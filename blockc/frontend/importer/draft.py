"""A spec drafted from a bare checkpoint's names and shapes, with a blank for all that they cannot show."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from blockc.errors import InputError, listing
from blockc.frontend.importer.layers import Section, without_nulls
from blockc.frontend.importer.writing import UNKNOWN, CommentedSpec
from blockc.frontend.weights.tensors import Stored
from blockc.spec.document import BLANK

_NUMBERED = re.compile(r"((?:.*?\.)??)(\d+)\.(.+)")
_ATTENTION = r"att|mha|(^|\.)(sa|w_?[qkvo]|[qkvo]_?(proj|lin\w*)|out_proj|qkv\w*)$"
_PROJECTIONS = {
    name: rf"(^|[._])(w_?)?({name[0]}|{name})(_?(proj|lin|linear))?$" for name in ("query", "key", "value")
}
_FFN_NORM = r"2|ff|mlp|feed|post_att|final|^output"
_HINTS = {
    "block.norm.kind": "layer or rms",
    "block.norm.placement": "pre is x + f(norm(x)), post is norm(x + f(x)); or parallel",
    "block.norm.eps": "PyTorch's LayerNorm has 1e-5",
    "block.attention.causal": "true if a token sees no later ones",
    "embeddings.scale": "1, unless the code multiplies the token vectors",
    "positions": "null, {kind: rotary, pairs: halves}, {kind: sinusoidal} or {kind: alibi}",
    "head.kind": "language_model, token_classification (add labels) or sequence_classification (pool too)",
}


@dataclass(frozen=True)
class _Module:
    name: str
    """The name within its layer, or the full name of a module outside the layers."""
    shape: tuple[int, ...]
    """The weight's shape, without axes of size 1."""
    weight: str
    bias: str | None
    """`weight` and `bias` are full tensor names, with `{i}` for the layer."""


def draft(tensors: Mapping[str, Stored]) -> CommentedSpec:
    return _Drafter(tensors).build()


def _modules(shapes: Mapping[str, tuple[int, ...]], prefix: str) -> list[_Module]:
    """Each weight with its bias."""
    biases = {
        name: bias
        for name in shapes
        for ours, theirs in (("weight", "bias"), ("gamma", "beta"))
        if name.endswith(ours) and (bias := name.removesuffix(ours) + theirs) in shapes
    }
    return [
        _Module(re.sub(r"[._](weight|gamma)$", "", name), shape, prefix + name, bias and prefix + bias)
        for name, shape in shapes.items()
        if name not in biases.values()
        for bias in [biases.get(name)]
    ]


def _is_a_buffer(tensor: Stored) -> bool:
    """Older checkpoints keep a causal mask in bytes."""
    return tensor.is_index or (tensor.dtype == "uint8" and bool((tensor.read() <= 1).all()))


def _only(modules: Iterable[_Module], pattern: str = "", wanted: bool = True) -> _Module | None:
    found = [module for module in modules if bool(re.search(pattern, module.name, re.IGNORECASE)) == wanted]
    return found[0] if len(found) == 1 else None


class _Drafter:
    def __init__(self, tensors: Mapping[str, Stored]) -> None:
        shapes = {
            name: tuple(size for size in tensor.shape if size > 1 or len(tensor.shape) == 2)
            for name, tensor in tensors.items()
            if tensor.is_float
        }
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
        sizes = Counter(size for module in self.inner if len(module.shape) < 3 for size in module.shape)
        self.width = max(sizes, key=sizes.__getitem__, default=1)
        buffers = (re.sub(r"\.\d+\.", ".*.", name) for name, x in tensors.items() if _is_a_buffer(x))
        self.buffers = list(dict.fromkeys(buffers))
        self.quantized = [name for name, x in tensors.items() if not (x.is_float or _is_a_buffer(x))]
        self.map: Section = {}
        self.notes: dict[str, str] = {}
        self.is_transposed = False

    def build(self) -> CommentedSpec:
        matrices = [module for module in self.inner if len(module.shape) == 2 and self.width in module.shape]
        in_attention = [module for module in matrices if re.search(_ATTENTION, module.name, re.IGNORECASE)]
        others = [module for module in matrices if module not in in_attention]
        # nn.MultiheadAttention has no positional encoding of its own.
        may_rotate = not any(module.name.endswith("in_proj") for module in in_attention)
        embeddings, positions = self.embeddings()
        spec = {
            "width": self.width,
            "layers": self.layers,
            "embeddings": embeddings,
            "positions": positions or (UNKNOWN if embeddings or may_rotate else None),
            "block": {
                "norm": self.norms(),
                "attention": self.attention(in_attention),
                "ffn": self.ffn(others),
            },
            "final_norm": self.outer_norm("final_norm", ""),
            "head": self.head(),
        }
        left = [module.weight for module in (*self.inner, *self.outer)] + self.quantized
        layout = {"map": self.map, "ignore": [*self.buffers, UNKNOWN] if left else self.buffers or None}
        if left:
            self.notes["weights.layout.ignore"] = (
                f"map these; list here only those that the model does not compute with: {listing(left, 40)}"
            )
        spec = without_nulls(spec | {"weights": {"layout": layout}})
        notes = {key: hint for key, hint in _HINTS.items() if _at(spec, key) is UNKNOWN} | self.notes
        preface = [
            f"A draft from names and shapes. Replace each {BLANK} with what the model's code does.",
            "A wrong value or a misplaced name can load cleanly, so compile with `against` to prove it.",
        ]
        return CommentedSpec(spec, preface, notes)

    def place(self, destination: str, module: _Module | None, **how: object) -> None:
        """Adds a line to the layout. With no module, the line is a blank."""
        if module is None:
            self.map[destination] = UNKNOWN
            return
        (self.inner if module in self.inner else self.outer).remove(module)
        if self.is_transposed and "{i}" in destination and len(module.shape) == 2:
            how["transpose"] = True
        names = {f"{destination}.weight": module.weight, f"{destination}.bias": module.bias}
        if module.weight.endswith(".weight"):
            names = {destination: module.weight.removesuffix(".weight")}
        self.map |= {
            ours: {"name": theirs, **how} if how else theirs for ours, theirs in names.items() if theirs
        }

    def rows(self, module: _Module) -> int:
        return module.shape[self.is_transposed]

    def embeddings(self) -> tuple[Section | None, Section | None]:
        def table(name: str, pattern: str) -> int | None:
            tables = [each for each in self.outer if each.shape[1:] == (self.width,) and not each.bias]
            if module := _only(tables, pattern):
                self.place(f"embeddings.{name}", module)
            return module.shape[0] if module else None

        size = table("position", r"pos|wpe|(^|\.)pe$")
        types = table("token_type", "type|segment")
        vocab = table("token", "(?<!un)emb(?!ed_out)|wte|tok")
        positions = {"kind": "learned", "size": size} if size else None
        if not vocab:
            return None, positions
        norm = self.outer_norm("embeddings.norm", "emb")
        return {"vocab": vocab, "token_types": types, "scale": UNKNOWN, "norm": norm}, positions

    def vectors(self, modules: list[_Module]) -> list[_Module]:
        """The modules that may be norms."""
        return [each for each in modules if each.shape == (self.width,) and not each.name.endswith("bias")]

    def outer_norm(self, destination: str, pattern: str) -> bool | None:
        if module := _only(self.vectors(self.outer), pattern):
            self.place(destination, module)
        return bool(module) or None

    def norms(self) -> Section:
        norms = self.vectors(self.inner)
        placement = UNKNOWN
        if len(norms) == 1:
            placement = "parallel_shared"
            self.place("layers.{i}.attention.norm", norms[0])
        elif len(norms) == 4:
            placement = "sandwich"
            for name in ("attention.norm", "attention.output_norm", "ffn.norm", "ffn.output_norm"):
                self.place(f"layers.{{i}}.{name}", None)
        else:
            self.place("layers.{i}.attention.norm", _only(norms, _FFN_NORM, wanted=False))
            self.place("layers.{i}.ffn.norm", _only(norms, _FFN_NORM))
        kind, bias = ("layer", None) if any(norm.bias for norm in norms) else (UNKNOWN, False)
        return {"kind": kind, "placement": placement, "eps": UNKNOWN, "bias": bias}

    def attention(self, modules: list[_Module]) -> Section:
        scope = "layers.{i}.attention"
        section: Section = {"heads": UNKNOWN}
        query, key, value = (_only(modules, pattern) for pattern in _PROJECTIONS.values())
        fused = None if query or not modules else max(modules, key=lambda module: sum(module.shape))
        output = _only(each for each in modules if each not in (query, key, value, fused))
        if fused:
            self.is_transposed = fused.shape[0] < fused.shape[1]
            name = f"{scope}.query+key+value"
            self.place(name, fused, **({} if fused.name.endswith("in_proj") else {"by_head": UNKNOWN}))
            hint = "false if all queries come first; true if query, key and value take turns head by head"
            self.notes[f"weights.layout.map.{name}.by_head"] = hint
        else:
            for name, module in zip(_PROJECTIONS, (query, key, value), strict=True):
                self.place(f"{scope}.{name}", module)
        self.place(f"{scope}.output", output)
        queries = output.shape[not self.is_transposed] if output else self.width
        keys = (self.rows(fused) - queries) // 2 if fused else self.rows(key) if key else queries
        self.notes["block.attention.heads"] = f"a divisor of {queries}"
        if keys != queries:
            section["kv_heads"] = UNKNOWN
            self.notes["block.attention.kv_heads"] = f"heads * {keys} / {queries}"
        if queries != self.width:
            section["head_size"] = UNKNOWN
            self.notes["block.attention.head_size"] = f"{queries} / heads"
        for name in ("query", "key"):
            if module := _only(self.inner, rf"(^|[._])({name[0]}|{name})_?(layer_?)?norm$"):
                self.place(f"{scope}.{name}_norm", module)
                section["qk_norm"] = True
        has_bias = any(module and module.bias for module in (query, fused))
        bias = "qkv" if has_bias and output and not output.bias else has_bias
        return section | {"causal": UNKNOWN, "bias": bias}

    def ffn(self, modules: list[_Module]) -> Section:
        scope = "layers.{i}.ffn"
        down = _only(module for module in modules if self.rows(module) == self.width)
        first = [module for module in modules if module is not down]
        hidden = down.shape[not self.is_transposed] if down else self.width
        is_fused = len(first) == 1 and self.rows(first[0]) == 2 * hidden
        if is_fused:
            self.place(f"{scope}.gate+up", first[0])
            hint = "write up+gate if the second half is activated"
            self.notes[f"weights.layout.map.{scope}.gate+up"] = hint
        elif len(modules) == 3:
            gate = _only(first, r"gate|w_?1$|wi_0")
            self.place(f"{scope}.gate", gate)
            self.place(f"{scope}.up", gate and _only(module for module in first if module is not gate))
        else:
            self.place(f"{scope}.up", _only(first))
        self.place(f"{scope}.down", down)
        is_gated = is_fused or len(modules) == 3
        hint = "swiglu, geglu, geglu_tanh, reglu or glu" if is_gated else "relu, gelu, gelu_tanh or silu"
        self.notes["block.ffn.activation"] = hint
        return {"activation": UNKNOWN, "hidden": hidden, "bias": any(module.bias for module in modules)}

    def head(self) -> Section | None:
        module = _only(each for each in self.outer if each.shape[1:] == (self.width,))
        if not module or module.shape[0] == self.width:
            return None
        self.place("head.output", module)
        self.notes["head"] = f"it gives {module.shape[0]} logits"
        return {"kind": UNKNOWN, "bias": bool(module.bias)}


def _at(section: Any, key: str) -> object:
    for name in key.split("."):
        section = section.get(name) if isinstance(section, dict) else None
    return section

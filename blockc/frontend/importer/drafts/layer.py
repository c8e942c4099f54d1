"""Drafts `block` from the modules of a checkpoint's last layer."""

from blockc.frontend.importer.drafts.draft import MAP, Draft, Edit
from blockc.frontend.importer.drafts.inventory import Module, matching, only
from blockc.frontend.importer.layers import Section
from blockc.frontend.importer.writing import UNKNOWN
from blockc.spec.sublayers import divisors
from blockc.verify.alternatives import EPSILONS

ATTENTION, FFN = "layers.{i}.attention", "layers.{i}.ffn"
_IN_ATTENTION = r"att|mha|(^|\.)(sa|w_?[qkvo]|[qkvo]_?(proj|lin\w*)|out_proj|qkv\w*)$"
_PROJECTIONS = {
    name: rf"(^|[._])(w_?)?({name[0]}|{name})(_?(proj|lin|linear))?$" for name in ("query", "key", "value")
}
_OF_THE_FFN = r"2|ff|mlp|feed|post_att|final|^output"
_NORM = r"norm|(^|[._])ln"
_LAYER_SCALE = r"(^|[._])(ls|layer_?scale|gamma|lambda|scale)_?\d*($|\.)"
_USUAL_HEAD_SIZE = 64
_PLAIN = ("gelu", "gelu_tanh", "relu", "silu", "quick_gelu")
_GATED = ("swiglu", "geglu", "geglu_tanh", "reglu", "glu")


def draft_block(draft: Draft) -> Section:
    inventory = draft.inventory
    matrices = [
        module for module in inventory.inner if len(module.shape) == 2 and inventory.width in module.shape
    ]
    attention = _attention(draft, matching(matrices, _IN_ATTENTION))
    ffn = _ffn(draft, matching(matrices, _IN_ATTENTION, wanted=False))
    layer_scale = _layer_scale(draft)
    return {"norm": _norms(draft), "attention": attention, "ffn": ffn, "layer_scale": layer_scale}


def _rows(draft: Draft, module: Module) -> int:
    return module.shape[draft.is_transposed]


def _place_pair(draft: Draft, part: str, modules: list[Module]) -> None:
    guesses = {
        f"{ATTENTION}.{part}": only(modules, _OF_THE_FFN, wanted=False),
        f"{FFN}.{part}": only(modules, _OF_THE_FFN),
    }
    draft.place_all(part, guesses, modules)


def _layer_scale(draft: Draft) -> bool | None:
    vectors = draft.inventory.vectors(draft.inventory.inner)
    gains = [module for module in vectors if not module.bias]
    # Beside two norms with biases, two vectors without them can only be gains.
    if len(vectors) != 4 or len(gains) != 2:
        gains = matching(matching(gains, _NORM, wanted=False), _LAYER_SCALE)
    if len(gains) != 2:
        return None
    _place_pair(draft, "layer_scale", gains)
    for module in set(gains) & set(draft.inventory.inner):
        draft.take(module)
    return True


def _norms(draft: Draft) -> Section:
    norms = draft.inventory.vectors(draft.inventory.inner)
    if len(norms) == 1:
        hint, placements = "with one norm, a spec has only parallel_shared", ["parallel_shared"]
        draft.place(f"{ATTENTION}.norm", norms[0])
    elif len(norms) == 4:
        hint, placements = "with four norms, a spec has only sandwich: x + norm(f(norm(x)))", ["sandwich"]
        names = [f"{scope}.{name}" for scope in (ATTENTION, FFN) for name in ("norm", "output_norm")]
        draft.place_all("norm", dict.fromkeys(names), norms)
    else:
        hint = "pre is x + f(norm(x)), post is norm(x + f(x)); or parallel"
        placements = ["pre", "post", "parallel", "deepnorm"]
        _place_pair(draft, "norm", norms)
    has_bias = any(norm.bias for norm in norms)
    epsilons = list(dict.fromkeys([1e-5, 1e-6, *EPSILONS]))
    return {
        "kind": "layer" if has_bias else draft.blank("block.norm.kind", "layer or rms", ["rms", "layer"]),
        "placement": draft.blank("block.norm.placement", hint, placements),
        "eps": draft.settings.get("eps")
        or draft.blank("block.norm.eps", "PyTorch's LayerNorm has 1e-5", epsilons),
        "bias": None if has_bias else False,
    }


def _attention(draft: Draft, modules: list[Module]) -> Section:
    width = draft.inventory.width
    query, key, value = (only(modules, pattern) for pattern in _PROJECTIONS.values())
    is_fused = not query and 0 < len(modules) < 4
    fused = max(modules, key=lambda module: sum(module.shape)) if is_fused else None
    output = only(each for each in modules if each not in (query, key, value, fused))
    if fused:
        draft.is_transposed = fused.shape[0] < fused.shape[1]
        _place_fused(draft, fused)
    guesses = {} if fused else dict(zip(_PROJECTIONS, (query, key, value), strict=True))
    guesses = {f"{ATTENTION}.{name}": module for name, module in (guesses | {"output": output}).items()}
    draft.place_all("projections", guesses, [module for module in modules if module is not fused])
    queries = output.shape[not draft.is_transposed] if output else width
    keys = (_rows(draft, fused) - queries) // 2 if fused else _rows(draft, key) if key else queries
    section = _heads(draft, queries, keys)
    for name in ("query", "key"):
        if module := only(draft.inventory.inner, rf"(^|[._])({name[0]}|{name})_?(layer_?)?norm$"):
            draft.place(f"{ATTENTION}.{name}_norm", module)
            section["qk_norm"] = True
    has_bias = any(module.bias for module in modules if module is not output)
    causal = draft.blank("block.attention.causal", "true if a token sees no later ones", [False, True])
    return section | {
        "causal": causal,
        "bias": "qkv" if has_bias and output and not output.bias else has_bias,
    }


def _place_fused(draft: Draft, fused: Module) -> None:
    name = f"{ATTENTION}.query+key+value"
    if fused.name.endswith("in_proj"):  # nn.MultiheadAttention's
        draft.place(name, fused)
        return
    draft.place(name, fused, by_head=UNKNOWN)
    hint = "false if all queries come first; true if query, key and value take turns head by head"
    draft.notes[".".join([*MAP, name, "by_head"])] = hint
    draft.choices["by_head"] = [draft.as_edit(name, fused, **how) for how in ({}, {"by_head": True})]


def _heads(draft: Draft, queries: int, keys: int) -> Section:
    """`queries` and `keys` are the widths of those projections."""

    def sizes(heads: int) -> Section:
        section = {"heads": heads} | ({"kv_heads": heads * keys // queries} if keys != queries else {})
        return section | ({"head_size": queries // heads} if queries != draft.inventory.width else {})

    counts = [heads for heads in divisors(queries) if keys % (queries // heads) == 0]
    if (saved := draft.settings.get("heads")) in counts:
        draft.notes["block.attention.heads"] = "as saved with the checkpoint"
        return sizes(int(saved or 0))
    counts.sort(key=lambda heads: abs(queries // heads - _USUAL_HEAD_SIZE))
    draft.choices["heads"] = [{("block", "attention", key): x for key, x in sizes(n).items()} for n in counts]
    hints = {
        "heads": f"a divisor of {queries}",
        "kv_heads": f"heads * {keys} / {queries}",
        "head_size": f"{queries} / heads",
    }
    draft.notes |= {f"block.attention.{key}": hint for key, hint in hints.items()}
    return dict.fromkeys(sizes(1), UNKNOWN)


def _ffn(draft: Draft, modules: list[Module]) -> Section:
    width = draft.inventory.width
    down = only(module for module in modules if _rows(draft, module) == width)
    first = [module for module in modules if module is not down]
    hidden = down.shape[not draft.is_transposed] if down else width
    is_fused = len(first) == 1 and _rows(draft, first[0]) == 2 * hidden
    guesses: dict[str, Module | None] = {"up": only(first)}
    if is_fused:
        _place_halves(draft, first[0])
        guesses = {}
    elif len(modules) == 3:
        gate = only(first, r"gate|w_?1$|wi_0")
        guesses = {"gate": gate, "up": gate and only(module for module in first if module is not gate)}
    named = {f"{FFN}.{name}": module for name, module in (guesses | {"down": down}).items()}
    draft.place_all("ffn", named, [module for module in modules if not (is_fused and module in first)])
    activations = _GATED if is_fused or len(modules) == 3 else _PLAIN
    activation = draft.blank(
        "block.ffn.activation", f"{', '.join(activations[:-1])} or {activations[-1]}", activations
    )
    has_bias = any(module.bias for module in first)
    return {
        "activation": activation,
        "hidden": hidden,
        "bias": has_bias or ("down" if down and down.bias else False),
    }


def _place_halves(draft: Draft, module: Module) -> None:
    name = f"{FFN}.gate+up"
    draft.take(module)
    draft.map[name] = UNKNOWN
    source = module.weight.removesuffix(".weight")
    draft.notes[".".join([*MAP, name])] = f"{source}; write up+gate if its second half is the activated one"
    cleared: Edit = {(*MAP, name): None}
    draft.choices["halves"] = [
        {**cleared, **draft.as_edit(each, module)} for each in (name, f"{FFN}.up+gate")
    ]

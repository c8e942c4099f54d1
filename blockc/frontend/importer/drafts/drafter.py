"""A spec from a bare checkpoint's names and shapes, with a blank for all that they cannot show."""

import math
from collections.abc import Iterator, Mapping

from blockc.errors import listing
from blockc.frontend.importer.drafts.draft import Draft, Edit
from blockc.frontend.importer.drafts.head import draft_head
from blockc.frontend.importer.drafts.inventory import Inventory, Module, matching, only
from blockc.frontend.importer.drafts.layer import draft_block
from blockc.frontend.importer.layers import Section, without_nulls
from blockc.frontend.importer.writing import UNKNOWN, CommentedSpec
from blockc.frontend.weights.tensors import Stored
from blockc.spec.document import BLANK
from blockc.spec.sublayers import divisors
from blockc.verify.alternatives import ROTARY_BASES

_POSITIONS = r"pos|wpe|(^|\.)pe$"


def draft_spec(
    tensors: Mapping[str, Stored], settings: Mapping[str, float]
) -> tuple[CommentedSpec, dict[str, list[Edit]]]:
    """The spec, and the possible answers to each of its open questions."""
    inventory = Inventory(tensors)
    draft = Draft(inventory, settings)
    # nn.MultiheadAttention has no positional encoding of its own.
    may_rotate = not matching(inventory.inner, "in_proj$")
    positions = _table(draft, "position", _POSITIONS)
    patches = _patches(draft, positions)
    embeddings = None if patches else _embeddings(draft)
    spec: Section = {
        "width": inventory.width,
        "layers": inventory.layers,
        "embeddings": embeddings,
        "patches": patches,
        "positions": {"kind": "learned", "size": positions} if positions else None,
        "block": draft_block(draft),
    }
    if not positions and (embeddings or may_rotate):
        spec["positions"] = _unknown_positions(draft)
    input_norm = _norm(draft, "head.input_norm", "(fc|head)[._]norm")
    spec["final_norm"] = _norm(draft, "final_norm", "")
    spec["head"] = draft_head(draft, embeddings["vocab"] if embeddings else None, bool(patches), input_norm)
    if not (positions or patches) and (longest := settings.get("sequence")):
        spec["limits"] = {"sequence": int(longest)}
    spec["weights"] = {"layout": {"map": draft.map, "ignore": _ignored(draft)}}
    preface = [
        f"A draft from names and shapes. Replace each {BLANK} with what the model's code does.",
        "A wrong value or a misplaced name can load cleanly, so compile with `against` to prove it.",
    ]
    return CommentedSpec(without_nulls(spec), preface, draft.notes), draft.choices


def _table(draft: Draft, name: str, pattern: str) -> int | None:
    """Places the table, and returns its rows."""
    width = draft.inventory.width
    tables = [each for each in draft.inventory.outer if each.shape[-1:] == (width,) and len(each.shape) <= 2]
    if not (module := only((each for each in tables if not each.bias and not _is_a_norm(each)), pattern)):
        return None
    draft.place(f"embeddings.{name}", module)
    return math.prod(module.shape) // width


def _is_a_norm(module: Module) -> bool:
    return len(module.shape) == 1 and module.weight != module.name


def _norm(draft: Draft, destination: str, pattern: str) -> bool | None:
    if module := only(draft.inventory.vectors(draft.inventory.outer), pattern):
        draft.place(destination, module)
    return bool(module) or None


def _embeddings(draft: Draft) -> Section | None:
    types = _table(draft, "token_type", "type|segment")
    if not (vocab := _table(draft, "token", "(?<!un)emb(?!ed_out)|wte|(?<!cls_)(?<!class_)tok")):
        return None
    hint = "1, unless the code multiplies the token vectors"
    scale = draft.blank("embeddings.scale", hint, [1, draft.inventory.width**0.5])
    return {
        "vocab": vocab,
        "token_types": types,
        "scale": scale,
        "norm": _norm(draft, "embeddings.norm", "emb"),
    }


def _patches(draft: Draft, positions: int | None) -> Section | None:
    width = draft.inventory.width
    kernels = [each for each in draft.inventory.outer if len(each.shape) == 4 and each.shape[0] == width]
    if not (kernel := only(each for each in kernels if each.shape[2] == each.shape[3])):
        return None
    draft.place("embeddings.patch", kernel)
    _, channels, size, _ = kernel.shape
    has_class_token = bool(_table(draft, "class_token", "cls|class_(tok|emb)"))
    registers = _table(draft, "registers", "reg(ister)?_?tok")
    section = {
        "size": size,
        "image": UNKNOWN,
        "channels": channels,
        "class_token": None if has_class_token else False,
        "registers": registers,
        "bias": None if kernel.bias else False,
        "norm": _norm(draft, "embeddings.norm", "pre|emb"),
    }
    leading = {"class": int(has_class_token), "all": has_class_token + (registers or 0), "patches": 0}
    images = list(_images(size, positions or 0, leading))
    draft.choices["image"] = [{("patches", key): value for key, value in image.items()} for image in images]
    squares = [image for image in images if isinstance(image["image"], int)]
    draft.notes["patches.image"] = "its side, or [height, width]"
    if len(squares) == 1:
        draft.notes["patches.image"] = "the only square that the positions fit"
        section |= squares[0]
    return section


def _images(size: int, positions: int, leading: dict[str, int]) -> Iterator[Section]:
    """Each image that has as many patches as the positions leave room for, the squarest first."""
    names = {count: name for name, count in reversed(leading.items())}
    grids = [
        (high, (positions - count) // high, name)
        for count, name in names.items()
        if positions > count
        for high in divisors(positions - count)
    ]
    for high, wide, name in sorted(grids, key=lambda grid: max(grid[:2]) / min(grid[:2])):
        image = high * size if high == wide else [high * size, wide * size]
        yield {"image": image, "positioned": None if name == "class" else name}


def _unknown_positions(draft: Draft) -> object:
    saved = draft.settings.get("base")
    stated = f", base: {saved:g}" if saved else ""
    rotary = [
        without_nulls({"kind": "rotary", "pairs": pairs, "base": saved, "fraction": fraction})
        for fraction in (None, 0.5, 0.25)
        for pairs in ("halves", "interleaved")
    ]
    others = [{"kind": "sinusoidal"}, {"kind": "sinusoidal", "pairs": "halves"}, {"kind": "alibi"}]
    hint = f"null, {{kind: rotary, pairs: halves{stated}}}, {{kind: sinusoidal}} or {{kind: alibi}}"
    blank = draft.blank("positions", hint, [None, *rotary, *others])
    key: tuple[str, ...] = ("positions", "base")
    draft.choices["base"] = [{}, *({key: base} for base in ROTARY_BASES)]
    return blank


def _ignored(draft: Draft) -> list[object] | None:
    inventory = draft.inventory
    modules = [*inventory.inner, *inventory.outer]
    if not (left := [module.weight for module in modules] + inventory.quantized):
        return [*inventory.buffers] or None
    hint = f"map these; list here only those that the model does not compute with: {listing(left, 40)}"
    unused = [*inventory.buffers, *left, *(module.bias for module in modules if module.bias)]
    return [*inventory.buffers, draft.blank("weights.layout.ignore", hint, [unused])]

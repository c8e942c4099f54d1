"""The user's own inputs, as probes."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file

from blockc.bundle.signature import Signature
from blockc.errors import InputError
from blockc.runtime.text import Tokenizer, padded
from blockc.spec import Spec
from blockc.verify.golden import MAX_BYTES, probe_from, read_arrays
from blockc.verify.rows import POSITION_IDS, Probe

GetTokenizer = Callable[[], Tokenizer | None]

# The reference runs the inputs in float64, and holds all their hidden states at once.
MAX_TOKENS = 2**16
_MAX_TEXT_BYTES = 2**22


def read_inputs(
    path: Path, spec: Spec, signature: Signature, tokenizer: GetTokenizer, takes_positions: bool = False
) -> Probe:
    try:
        arrays = _read(path, spec, tokenizer)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}", "check the path") from None
    if name := min(arrays.keys() & signature.outputs.keys(), default=None):
        remedy = "give inputs only; a recording goes to --against"
        raise InputError(f"{path} holds the output `{name}`", remedy)
    positions = arrays.pop(POSITION_IDS, None) if takes_positions else None
    probe = probe_from(path, str(path), arrays, signature)
    if not 0 < (count := int(probe.real.sum())) <= MAX_TOKENS:
        raise InputError(f"{path} holds {count:,} real tokens", f"give 1 to {MAX_TOKENS:,}")
    if positions is None:
        return probe
    limit = signature.max_sequence
    is_in_range = positions.dtype.kind in "iu" and ((positions >= 0) & (positions < limit)).all()
    if positions.shape != probe.real.shape or not is_in_range:
        cause = f"in {path}, `{POSITION_IDS}` is not {list(probe.real.shape)} integers below {limit}"
        raise InputError(cause, "give one for each token, or leave it out")
    return replace(probe, inputs={**probe.inputs, POSITION_IDS: positions.astype(np.int64)})


def _read(path: Path, spec: Spec, tokenizer: GetTokenizer) -> dict[str, np.ndarray]:
    suffix = path.suffix.lower()
    if path.stat().st_size > (most := MAX_BYTES if suffix in (".npz", ".safetensors") else _MAX_TEXT_BYTES):
        raise InputError(f"{path} is larger than {most >> 20:,} MiB", "keep fewer rows")
    if suffix == ".npz":
        return read_arrays(path)
    if suffix in (".txt", ".tsv", ""):
        return _tokenized(path, spec, tokenizer())
    if suffix != ".safetensors":
        remedy = "give an .npz, .safetensors, .txt or .tsv file"
        raise InputError(f"blockc cannot tell what {path} holds", remedy)
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise InputError(f"cannot read {path} as safetensors: {error}", "save it again") from None
    return {name: (x.float() if x.is_floating_point() else x).numpy() for name, x in tensors.items()}


def _tokenized(path: Path, spec: Spec, tokenizer: Tokenizer | None) -> dict[str, np.ndarray]:
    takes_pairs = spec.head is not None and spec.head.kind.scores
    texts = _texts_by_line(path, takes_pairs)
    if not tokenizer:
        remedy = "add `text: true` to it, or give token ids"
        raise InputError(f"{path} is text, and the spec has no tokenizer", remedy)
    try:
        # Engine and reference get the same tokens, so truncation takes nothing from the comparison.
        encodings = tokenizer.encode(list(texts.values()), None, truncate=tokenizer.has_a_limit)
    except InputError as error:
        numbers = list(texts)
        cause = re.sub(
            r"`texts\[(\d+)\]`", lambda row: f"line {numbers[int(row[1])]}", error.problems[0].cause
        )
        raise InputError(f"in {path}, {cause}", "shorten it") from None
    if (count := sum(map(len, encodings))) > MAX_TOKENS:
        raise InputError(f"{path} holds {count:,} real tokens", f"give 1 to {MAX_TOKENS:,}")
    return padded(tokenizer.signature, encodings)


def _texts_by_line(path: Path, takes_pairs: bool) -> dict[int, str | list[str]]:
    rows = {number: cells for number, cells in _cells_by_line(path, takes_pairs) if any(cells)}
    # A spreadsheet may write columns that it has only formatted.
    columns = max((at + 1 for cells in rows.values() for at, cell in enumerate(cells) if cell), default=0)
    for number, cells in rows.items():
        if any(cells[2 if takes_pairs else 1 :]):
            remedy = "give one text, or a pair" if takes_pairs else "this model takes one text on each line"
            raise InputError(f"line {number} of {path} has {len(cells[:columns])} columns", remedy)
    return {number: cells[:2] if min(columns, len(cells)) > 1 else cells[0] for number, cells in rows.items()}


def _cells_by_line(path: Path, takes_pairs: bool) -> Iterator[tuple[int, list[str]]]:
    """A .tsv is read as a spreadsheet writes it. In any other file, a quotation mark is part of the text."""
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, at byte {error.start}", "save it as UTF-8") from None
    if "\0" in content:
        raise InputError(f"{path} holds zero bytes, so it is not UTF-8 text", "save it as UTF-8")
    if path.suffix.lower() != ".tsv":
        for number, line in enumerate(content.split("\n"), start=1):
            yield number, [cell.strip() for cell in (line.split("\t") if takes_pairs else [line])]
        return
    reader = csv.reader(io.StringIO(content), csv.excel_tab, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {number} of {path} cannot be read as a spreadsheet's: {error}",
            "double each quotation mark and quote its whole cell, or name the file .txt, where they are text",
        ) from None

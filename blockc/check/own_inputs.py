"""The user's own inputs, as probes."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file

from blockc.check.recordings import MOST_BYTES, read_arrays
from blockc.check.rows import Probe
from blockc.errors import InputError
from blockc.runtime.inputs import prepare_inputs
from blockc.runtime.signature import Signature
from blockc.runtime.text import Tokenizer
from blockc.spec import Spec
from blockc.spec.model import HeadKind

GetTokenizer = Callable[[], Tokenizer | None]

# The reference runs them in float64, and holds all their states at once.
MOST_TOKENS = 2**16
_MOST_TEXT_BYTES = 2**22


def read_inputs(path: Path, spec: Spec, signature: Signature, tokenizer: GetTokenizer) -> Probe:
    try:
        arrays = _read(path, spec, tokenizer)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}", "check the path") from None
    if name := min(arrays.keys() & signature.outputs.keys(), default=None):
        raise InputError(
            f"{path} holds the output `{name}`", "give inputs only; a recording goes to --against"
        )
    try:
        probe = Probe(str(path), prepare_inputs(signature, arrays), signature)
    except InputError as error:
        raise InputError(f"in {path}, {error.problems[0].cause}", error.problems[0].remedy) from None
    if not 0 < (count := int(probe.real.sum())) <= MOST_TOKENS:
        raise InputError(f"{path} holds {count:,} real tokens", f"give 1 to {MOST_TOKENS:,}")
    return probe


def _read(path: Path, spec: Spec, tokenizer: GetTokenizer) -> dict[str, np.ndarray]:
    suffix = path.suffix.lower()
    if path.stat().st_size > (most := MOST_BYTES if suffix in (".npz", ".safetensors") else _MOST_TEXT_BYTES):
        raise InputError(f"{path} is larger than {most >> 20:,} MiB", "keep fewer rows")
    if suffix == ".npz":
        return read_arrays(path)
    if suffix in (".txt", ".tsv", ""):
        return _tokenized(path, spec, tokenizer())
    if suffix != ".safetensors":
        raise InputError(
            f"blockc cannot tell what {path} holds", "give an .npz, .safetensors, .txt or .tsv file"
        )
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise InputError(f"cannot read {path} as safetensors: {error}", "save it again") from None
    return {name: (x.float() if x.is_floating_point() else x).numpy() for name, x in tensors.items()}


def _tokenized(path: Path, spec: Spec, tokenizer: Tokenizer | None) -> dict[str, np.ndarray]:
    """A text on each line. For a classifier, a tab parts the two of a pair."""
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n")]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, at byte {error.start}", "save it as UTF-8") from None
    if any("\0" in line for line in lines):
        raise InputError(f"{path} holds zero bytes, so it is not UTF-8 text", "save it as UTF-8")
    if not tokenizer:
        raise InputError(
            f"{path} is text, and the spec has no tokenizer", "add `text: true` to it, or give token ids"
        )
    head = spec.head
    takes_pairs = head is not None and head.kind is HeadKind.SEQUENCE_CLASSIFICATION
    texts: list[str | list[str]] = []
    for number, line in enumerate(lines, start=1):
        parts = line.split("\t") if takes_pairs else [line]
        if len(parts) > 2:
            raise InputError(f"line {number} of {path} has {len(parts)} columns", "give one text, or a pair")
        texts += [parts if len(parts) == 2 else line] if line else []
    try:
        encodings = tokenizer.encode(texts, None, truncate=True)
    except InputError as error:
        numbers, (first, *_) = [at for at, line in enumerate(lines, start=1) if line], error.problems
        cause = re.sub(r"`texts\[(\d+)\]`", lambda row: f"line {numbers[int(row[1])]}", first.cause)
        raise InputError(f"in {path}, {cause}", first.remedy) from None
    if (count := sum(map(len, encodings))) > MOST_TOKENS:
        raise InputError(f"{path} holds {count:,} real tokens", f"give 1 to {MOST_TOKENS:,}")
    return tokenizer.padded(encodings)

"""`blockc run`: what each kind of engine prints for some text."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from blockc.bundle.folder import CHAT_TEMPLATE
from blockc.errors import InputError, printable
from blockc.runtime import Engine

_USUAL_NEW_TOKENS = 256


def try_engine(
    engine: Engine, texts: list[str], raw: bool, adapter: str | None, truncate: bool, options: dict[str, Any]
) -> None:
    manifest, logits = engine.bundle.manifest, engine.signature.outputs.get("logits")
    if "input_ids" not in engine.signature.inputs:
        raise InputError(
            f"this model takes `{next(iter(engine.signature.inputs))}`, not text",
            "call `Engine.run` in Python",
        )
    if manifest.decoding:
        if truncate:
            raise InputError("a prompt is never cut, so --truncate has no effect", "remove it")
        for text in texts:
            _generate(
                engine, text, CHAT_TEMPLATE in manifest.files and not raw, options | {"adapter": adapter}
            )
        return
    if raw or options:
        name = next(iter(options), "raw").replace("_", "-")
        raise InputError(f"this model does not generate, so --{name} has no effect", "remove it")
    lines = _vectors if logits is None else _token_labels if logits.per_token else _scores
    for line in lines(engine, texts, adapter, truncate):
        print(printable(line))


def _generate(engine: Engine, text: str, as_chat: bool, options: dict[str, Any]) -> None:
    prompt = [{"role": "user", "content": text}] if as_chat else text
    room = (
        engine.signature.max_sequence
        + 1
        - (len(engine.signature.decoder_start) or engine.prompt_length(prompt))
    )
    options = {"max_new_tokens": max(1, min(_USUAL_NEW_TOKENS, room))} | options
    end = None
    for token in engine.stream([prompt], **options):
        print("\t".join(map(printable, (token.text or "").split("\t"))), end="", flush=True)
        end = token.end
    print()
    if end == "length":
        print(f"(cut off after {options['max_new_tokens']} tokens; see --max-new-tokens)", file=sys.stderr)


def _vectors(engine: Engine, texts: list[str], adapter: str | None, truncate: bool) -> Iterator[str]:
    if "sentence_embedding" not in engine.signature.outputs:
        for text in texts:
            for token, state in _by_token(engine, text, "last_hidden_state", adapter, truncate):
                yield f"{_abridged(state)}  {token}"
        return
    vectors = engine.embed(texts, adapter=adapter, truncate=truncate)
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    for row, text in enumerate(texts):
        similarity = f"cosine {units[row] @ units[0]:6.3f}  " if len(texts) > 1 else ""
        yield f"{_abridged(vectors[row])}  {similarity}{text}"


def _abridged(vector: np.ndarray) -> str:
    return f"[{' '.join(f'{x:7.4f}' for x in vector[:4])} ... {len(vector)} in all]"


def _scores(engine: Engine, texts: list[str], adapter: str | None, truncate: bool) -> Iterator[str]:
    if engine.signature.outputs["logits"].shape[-1] == 1:
        query, *others = texts
        scores = engine.score(
            [(query, other) for other in others] or texts, adapter=adapter, truncate=truncate
        )
        yield from (f"{score:8.4f}  {text}" for score, text in zip(scores, others or texts, strict=True))
        return
    for scores, text in zip(engine.score(texts, adapter=adapter, truncate=truncate), texts, strict=True):
        best = ", ".join(f"{_label(engine, at)} {scores[at]:.4f}" for at in np.argsort(-scores)[:5])
        yield f"{best}  {text}"


def _token_labels(engine: Engine, texts: list[str], adapter: str | None, truncate: bool) -> Iterator[str]:
    for text in texts:
        for token, logits in _by_token(engine, text, "logits", adapter, truncate):
            yield f"{_label(engine, int(logits.argmax())):<10} {token}"


def _by_token(
    engine: Engine, text: str, output: str, adapter: str | None, truncate: bool
) -> Iterator[tuple[str, np.ndarray]]:
    inputs = engine.tokenize([text], truncate=truncate)
    found = engine.run(**inputs, adapter=adapter, outputs=[output])[output][0]
    for at in np.flatnonzero(inputs["attention_mask"][0]):
        yield engine.decode(inputs["input_ids"][0, at : at + 1]), found[at]


def _label(engine: Engine, index: int) -> str:
    return engine.labels[index] if engine.labels else f"label {index}"

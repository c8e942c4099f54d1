"""`blockc run`, and what it prints for each kind of engine."""

import sys
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

import blockc
from blockc.bundle.folder import CHAT_TEMPLATE
from blockc.cli.options import BundlePath, Truncate, argument, flag, option
from blockc.errors import InputError, printable
from blockc.runtime import Engine

_DEFAULT_NEW_TOKENS = 256


def command(
    bundle: BundlePath,
    texts: Annotated[list[str], argument("TEXT...", "One text or more.")],
    max_new_tokens: Annotated[
        int | None, option("N", "The most tokens to generate. Default: up to 256.")
    ] = None,
    temperature: Annotated[float | None, option("T", "Sample. Default: greedy.")] = None,
    top_k: Annotated[int | None, option("K", "Among the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, option("P", "Among those that reach P.")] = None,
    seed: Annotated[int | None, option("N", "Makes sampling repeatable.")] = None,
    raw: Annotated[bool, flag("--raw", "Continue the text, without the chat template.")] = False,
    adapter: Annotated[str | None, option("NAME", "A switchable LoRA adapter.")] = None,
    truncate: Truncate = False,
) -> None:
    """Try an engine on text: generate, embed, rerank or label, as its head allows.

    A reranker takes a query, and then the texts to score against it.
    """
    engine = blockc.load(bundle)
    manifest = engine.bundle.manifest
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    options = {name: x for name, x in {"max_new_tokens": max_new_tokens, **sampling}.items() if x is not None}
    if "input_ids" not in engine.signature.inputs:
        cause = f"this model takes `{next(iter(engine.signature.inputs))}`, not text"
        raise InputError(cause, "call `Engine.run` in Python")
    if manifest.decoding:
        if truncate:
            raise InputError("a prompt is never cut, so --truncate has no effect", "remove it")
        as_chat = CHAT_TEMPLATE in manifest.files and not raw
        for text in texts:
            _generate(engine, text, as_chat, options | {"adapter": adapter})
        return
    if raw or options:
        name = next(iter(options), "raw").replace("_", "-")
        raise InputError(f"this model does not generate, so --{name} has no effect", "remove it")
    logits = engine.signature.outputs.get("logits")
    lines = _vectors if logits is None else _token_labels if logits.per_token else _scores
    for line in lines(engine, texts, adapter, truncate):
        print(printable(line))


def _generate(engine: Engine, text: str, as_chat: bool, options: dict[str, Any]) -> None:
    prompt = [{"role": "user", "content": text}] if as_chat else text
    prefix_length = len(engine.signature.decoder_start) or engine.prompt_length(prompt)
    room = engine.signature.max_sequence + 1 - prefix_length
    options = {"max_new_tokens": max(1, min(_DEFAULT_NEW_TOKENS, room))} | options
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
        pairs = [(query, other) for other in others]
        scores = engine.score(pairs or texts, adapter=adapter, truncate=truncate)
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
    values = engine.run(**inputs, adapter=adapter, outputs=[output])[output][0]
    for at in np.flatnonzero(inputs["attention_mask"][0]):
        yield engine.decode(inputs["input_ids"][0, at : at + 1]), values[at]


def _label(engine: Engine, index: int) -> str:
    return engine.labels[index] if engine.labels else f"label {index}"

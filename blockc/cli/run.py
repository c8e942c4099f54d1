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
from blockc.runtime.spans import Span

_DEFAULT_NEW_TOKENS = 256
_SHOWN = 5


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
    """Try an engine on text: generate, embed, rerank, label or answer, as its head allows.

    A reranker takes a query, and then the texts to score against it.
    A model that answers takes a question, and then the passages to search.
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
    for line in _LINES[manifest.head.get("kind")](engine, texts, adapter, truncate):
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


def _states(engine: Engine, texts: list[str], adapter: str | None, truncate: bool) -> Iterator[str]:
    for text in texts:
        for token, state in _by_token(engine, text, "last_hidden_state", adapter, truncate):
            yield f"{_abridged(state)}  {token}"


def _vectors(engine: Engine, texts: list[str], adapter: str | None, truncate: bool) -> Iterator[str]:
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
        best = ", ".join(f"{_label(engine, at)} {scores[at]:.4f}" for at in np.argsort(-scores)[:_SHOWN])
        yield f"{best}  {text}"


def _entities(engine: Engine, texts: list[str], adapter: str | None, truncate: bool) -> Iterator[str]:
    for text, spans in zip(texts, engine.entities(texts, adapter=adapter, truncate=truncate), strict=True):
        yield text
        yield from (f"  {_described(span)}" for span in spans) if spans else ["  no entities"]


def _answers(engine: Engine, texts: list[str], adapter: str | None, truncate: bool) -> Iterator[str]:
    question, *passages = texts
    if not passages:
        raise InputError("there is no passage to answer from", "give the question, and then a passage")
    for span in engine.answer([(question, each) for each in passages], adapter=adapter, truncate=truncate):
        yield _described(span) if span else "no answer"


def _described(span: Span) -> str:
    return f"{span.label:<8} {span.score:.4f}  {f'{span.start}:{span.end}':<9} {span.text}"


def _terms(engine: Engine, texts: list[str], adapter: str | None, truncate: bool) -> Iterator[str]:
    for weights, text in zip(engine.embed(texts, adapter=adapter, truncate=truncate), texts, strict=True):
        yield f"{_highest(engine, weights)} ... {np.count_nonzero(weights)} in all  {text}"


def _filled_masks(engine: Engine, texts: list[str], adapter: str | None, truncate: bool) -> Iterator[str]:
    settings = engine.bundle.manifest.text
    mask = settings.special_tokens.get("mask_token") if settings else None
    for text in texts:
        tokens = _by_token(engine, text, "logits", adapter, truncate)
        masked = [logits for token, logits in tokens if token.strip() == mask]
        if not masked:
            raise InputError("this model fills in masked tokens, and a text has none", f"write {mask} in it")
        yield text
        yield from (f"  {_highest(engine, np.exp(x - np.logaddexp.reduce(x)))}" for x in masked)


def _highest(engine: Engine, by_token: np.ndarray) -> str:
    best = np.argsort(-by_token)[:_SHOWN]
    return ", ".join(f"{engine.decode([at]).strip()} {by_token[at]:.4f}" for at in best if by_token[at])


def _by_token(
    engine: Engine, text: str, output: str, adapter: str | None, truncate: bool
) -> Iterator[tuple[str, np.ndarray]]:
    inputs = engine.tokenize([text], truncate=truncate)
    values = engine.run(**inputs, adapter=adapter, outputs=[output])[output][0]
    for at in np.flatnonzero(inputs["attention_mask"][0]):
        yield engine.decode(inputs["input_ids"][0, at : at + 1]), values[at]


def _label(engine: Engine, index: int) -> str:
    return engine.labels[index] if engine.labels else f"label {index}"


_LINES = {
    None: _states,
    "pooling": _vectors,
    "splade": _terms,
    "sequence_classification": _scores,
    "yes_no": _scores,
    "token_classification": _entities,
    "question_answering": _answers,
    "masked_language_model": _filled_masks,
}

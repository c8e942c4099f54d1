"""The routes of Hugging Face's text-embeddings-inference."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from starlette.responses import Response

from blockc.runtime.arguments import encodable
from blockc.runtime.embeddings import checked_dimensions, normalized
from blockc.runtime.engine import SCORES
from blockc.runtime.text import Encoded, require_tokenizer
from blockc.serving import texts
from blockc.serving.batching import MAX_BATCH_ROWS, MAX_BATCH_TOKENS
from blockc.serving.reranking import ranked, require_a_reranker
from blockc.serving.service import (
    MAX_ROWS,
    READERS,
    Body,
    Call,
    Refusal,
    Service,
    json_response,
    parsed,
    require_at_most,
)
from blockc.version import __version__

_WRONG_MODEL = 424
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_POOLS = {"first": "cls", "last": "last_token"}


class _Request(texts.TextRequest):
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None
    parameters: Body | None = None
    """huggingface_hub sends it empty."""

    @property
    def dropped_side(self) -> Literal["left", "right"] | None:
        if self.truncation_direction is None:
            return None
        return "left" if self.truncation_direction.lower() == "left" else "right"


class _EmbedSparse(_Request):
    inputs: Any
    prompt_name: str | None = None


class _Embed(_EmbedSparse):
    normalize: bool = True
    dimensions: int | None = None
    encoding_format: Literal["float"] | None = None


class _Predict(_Request):
    inputs: str | Annotated[list[str] | list[list[str]], Field(max_length=MAX_ROWS)]
    raw_scores: bool = False


class _Rerank(_Request):
    query: str
    texts: Annotated[list[str], Field(fail_fast=True)]
    raw_scores: bool = False
    return_text: bool = False


class _Tokenize(Body):
    inputs: str | Annotated[list[str], Field(fail_fast=True)]
    add_special_tokens: bool = True
    prompt_name: str | None = None


async def main_task(call: Call) -> Response:
    """`POST /`, where huggingface_hub's client sends every task."""
    if labels := texts.label_count(call.service):
        return await (rerank_texts if labels == 1 else predict)(call)
    return await (embed_sparse if _is_sparse(call.service) else embed)(call)


async def embed(call: Call) -> Response:
    service = call.service
    manifest = service.engine.bundle.manifest
    texts.require_an_embedder(service, _WRONG_MODEL)
    is_normalized = manifest.head["normalize"]

    def read() -> tuple[_Embed, list[Encoded]]:
        request = parsed(_Embed, call.body)
        checked_dimensions(manifest, request.dimensions)
        if is_normalized and not request.normalize:
            cause = "`normalize` is false, and this model normalises its embeddings itself"
            raise Refusal(400, f"{cause}; compile it with `--set head.normalize=false`")
        return request, _encode_inputs(call, request)

    def answer() -> Response:
        kept = vectors[:, : request.dimensions]
        return json_response((normalized(kept) if request.normalize else kept).tolist())

    request, encodings = await call.offload(read)
    vectors = await texts.run(call, request, encodings, "sentence_embedding")
    return await call.offload(answer, vectors.size)


async def embed_sparse(call: Call) -> Response:
    if not _is_sparse(call.service):
        cause = f"`{call.service.name}` makes no sparse embeddings; that takes `head.kind: splade`"
        raise Refusal(_WRONG_MODEL, cause)

    def read() -> tuple[_EmbedSparse, list[Encoded]]:
        request = parsed(_EmbedSparse, call.body)
        return request, _encode_inputs(call, request)

    def entries(vector: np.ndarray) -> list[dict[str, float]]:
        indices = np.flatnonzero(vector)
        return [
            {"index": i, "value": x} for i, x in zip(indices.tolist(), vector[indices].tolist(), strict=True)
        ]

    vectors = await texts.run(call, *await call.offload(read), "sentence_embedding")
    return await call.offload(lambda: json_response(list(map(entries, vectors))), vectors.size)


async def rerank_texts(call: Call) -> Response:
    def read() -> tuple[_Rerank, list[Encoded]]:
        request = parsed(_Rerank, call.body)
        return request, texts.encode(
            call, request, "texts", texts.pairs_of(request.query, "texts", request.texts)
        )

    require_a_reranker(call, _WRONG_MODEL)
    request, encodings = await call.offload(read, texts.size_of_pairs(call))
    scores = await ranked(call, request, encodings, "identity" if request.raw_scores else "sigmoid")
    return json_response(
        [
            {"index": at, "score": score} | ({"text": request.texts[at]} if request.return_text else {})
            for at, score in scores
        ]
    )


async def predict(call: Call) -> Response:
    if not (labels := _labels(call.service)):
        cause = f"`{call.service.name}` does not classify; that takes `head.kind: sequence_classification`"
        raise Refusal(_WRONG_MODEL, cause)

    def read() -> tuple[_Predict, bool, list[Encoded]]:
        request = parsed(_Predict, call.body)
        given: Any = [request.inputs] if isinstance(request.inputs, str) else request.inputs
        # A flat list is one text or one pair. Only a list of lists is a batch.
        is_batch = bool(given) and isinstance(given[0], list)
        rows = given if is_batch else [given]
        for row in rows:
            if len(texts.texts_or_ids("inputs", row)) > 2:
                raise Refusal(
                    400, 'a list of strings in `inputs` is one text or a pair; a batch is [["a"], ["b"]]'
                )
        items = [row[0] if len(row) == 1 else tuple(row) for row in rows]
        return request, is_batch, texts.encode(call, request, "inputs", items)

    def answer() -> Response:
        scores = logits if request.raw_scores else _probabilities(logits)
        orders = np.argsort(-logits, kind="stable").tolist()
        rows = [
            [{"score": own[at], "label": labels[at]} for at in order]
            for own, order in zip(scores.tolist(), orders, strict=True)
        ]
        return json_response(rows if is_batch else rows[0])

    request, is_batch, encodings = await call.offload(read)
    logits = await texts.run(call, request, encodings, "logits")
    return await call.offload(answer, 8 * logits.size)


async def tokenize(call: Call) -> Response:
    tokenizer = require_tokenizer(call.service.engine.tokenizer)

    def tokens(text: str, with_special_tokens: bool) -> list[dict[str, object]]:
        encoding = tokenizer.untruncated.encode(text, add_special_tokens=with_special_tokens)
        # The protocol counts bytes of UTF-8, and the tokenizer characters.
        at_byte = np.cumsum([0, *(len(character.encode()) for character in text)]).tolist()
        columns = encoding.ids, encoding.tokens, encoding.special_tokens_mask, encoding.offsets
        return [
            {"id": token, "text": piece, "special": True, "start": None, "stop": None}
            if is_special
            else {"id": token, "text": text[a:b], "special": False, "start": at_byte[a], "stop": at_byte[b]}
            for token, piece, is_special, (a, b) in zip(*columns, strict=True)
        ]

    def answer() -> Response:
        request = parsed(_Tokenize, call.body)
        prefix = tokenizer.prefix(request.prompt_name)
        given = [prefix + encodable("inputs", text) for text in texts.texts_or_ids("inputs", request.inputs)]
        require_at_most(sum(map(len, given)), texts.MAX_TEXT, "characters in `inputs`")
        return json_response([tokens(text, request.add_special_tokens) for text in given])

    return await call.offload(answer)


async def info(call: Call) -> Response:
    service = call.service
    manifest, tokenizer = service.engine.bundle.manifest, service.engine.tokenizer
    if labels := _labels(service):
        ids = {
            "id2label": dict(enumerate(labels)),
            "label2id": {label: at for at, label in enumerate(labels)},
        }
        model_type: dict[str, object] = {"reranker" if len(labels) == 1 else "classifier": ids}
    elif texts.embeds(service):
        pool = "splade" if _is_sparse(service) else str(manifest.head["pool"])
        model_type = {"embedding": {"pooling": _POOLS.get(pool, pool)}}
    else:
        cause = f"`{service.name}` neither embeds nor classifies text; see /v2/models/{service.name}"
        raise Refusal(_WRONG_MODEL, cause)
    return json_response(
        {
            "model_id": service.name,
            "served_model_name": service.name,
            "model_dtype": _DTYPES[manifest.dtype],
            "model_type": model_type,
            "max_concurrent_requests": call.max_queue,
            "max_input_length": tokenizer.longest_text if tokenizer else service.signature.max_sequence,
            "max_batch_tokens": MAX_BATCH_TOKENS,
            "max_batch_requests": MAX_BATCH_ROWS,
            "max_client_batch_size": MAX_ROWS,
            "auto_truncate": service.truncate_by_default,
            "tokenization_workers": READERS,
            "version": __version__,
            **dict.fromkeys(["model_sha", "sha", "docker_label"]),
        }
    )


def _is_sparse(service: Service) -> bool:
    return service.engine.bundle.manifest.head.get("kind") == "splade"


def _labels(service: Service) -> list[str]:
    count = texts.label_count(service)
    return list(service.engine.labels or (f"LABEL_{at}" for at in range(count))) if count else []


def _encode_inputs(call: Call, request: _EmbedSparse) -> list[Encoded]:
    return texts.encode(
        call, request, "inputs", texts.texts_or_ids("inputs", request.inputs), request.prompt_name
    )


def _probabilities(logits: np.ndarray) -> np.ndarray:
    if logits.shape[1] == 1:
        return SCORES["sigmoid"](logits)
    return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)))

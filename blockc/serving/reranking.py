"""Reranking, in the form that Jina and vLLM share, and in Cohere's."""

import uuid
from typing import Annotated

import numpy as np
from pydantic import Field
from starlette.responses import Response

from blockc.errors import InputError
from blockc.runtime.engine import SCORES
from blockc.runtime.text import Encoded, require_tokenizer
from blockc.serving import texts
from blockc.serving.service import Body, Call, Refusal, json_response, parsed

_Count = Annotated[int, Field(ge=1)]
_COHERE_DOCUMENT_TOKENS = 4096


class _Document(Body):
    text: str


class _Rerank(texts.TextRequest):
    query: str
    documents: Annotated[list[str | _Document], Field(min_length=1, fail_fast=True)]
    top_n: _Count | None = None
    return_documents: bool = False


class _CohereRerank(texts.TextRequest):
    query: str
    documents: Annotated[list[str], Field(min_length=1, fail_fast=True)]
    top_n: _Count | None = None
    max_tokens_per_doc: _Count | None = None
    priority: int | None = None


async def rerank(call: Call) -> Response:
    def read() -> tuple[_Rerank, list[str], list[Encoded]]:
        request = parsed(_Rerank, call.body)
        documents = [each if isinstance(each, str) else each.text for each in request.documents]
        pairs = texts.pairs_of(request.query, "documents", documents)
        return request, documents, texts.encode(call, request, "documents", pairs)

    require_a_reranker(call)
    request, documents, encodings = await call.offload(read, texts.size_of_pairs(call))
    results = [
        {"index": at, "relevance_score": score}
        | ({"document": {"text": documents[at]}} if request.return_documents else {})
        for at, score in await ranked(call, request, encodings, call.service.engine.bundle.manifest.score)
    ][: request.top_n]
    model = request.model or call.service.name
    return json_response({"model": model, "results": results, "usage": texts.usage_of(encodings)})


async def cohere_rerank(call: Call) -> Response:
    def read() -> tuple[_CohereRerank, list[Encoded]]:
        request = parsed(_CohereRerank, call.body)
        tokenizer = require_tokenizer(call.service.engine.tokenizer)
        limit = request.max_tokens_per_doc or _COHERE_DOCUMENT_TOKENS
        pairs = texts.pairs_of(request.query, "documents", request.documents)
        pairs = [(query, tokenizer.first_tokens(document, limit)) for query, document in pairs]
        if request.truncate is None and request.max_tokens_per_doc:
            request.truncate = True  # the client has agreed to lose the end of a document
        try:
            return request, texts.encode(call, request, "documents", pairs)
        except InputError as error:
            remedy = "to cut long documents, send `max_tokens_per_doc`, or start the server with --truncate"
            raise InputError(error.problems[0].cause, remedy) from None

    require_a_reranker(call)
    request, encodings = await call.offload(read, texts.size_of_pairs(call))
    scores = await ranked(call, request, encodings, "sigmoid")
    results = [{"index": at, "relevance_score": score} for at, score in scores[: request.top_n]]
    meta = {"api_version": {"version": "2"}, "tokens": {"input_tokens": sum(map(len, encodings))}}
    return json_response({"id": str(uuid.uuid4()), "results": results, "meta": meta})


def require_a_reranker(call: Call, status: int = 400) -> None:
    if texts.label_count(call.service) != 1:
        cause = f"`{call.service.name}` does not rerank; that takes a sequence classifier with one label"
        raise Refusal(status, cause)


async def ranked(
    call: Call, request: texts.TextRequest, encodings: list[Encoded], activation: str
) -> list[tuple[int, float]]:
    """Each pair's index and score, the best first."""
    logits = (await texts.run(call, request, encodings, "logits"))[:, 0]
    order = np.argsort(-logits, kind="stable")
    return list(zip(order.tolist(), SCORES[activation](logits[order]).tolist(), strict=True))

"""The routes that read texts and give one result for each: embeddings and reranking."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from starlette.responses import Response

from blockc.backends.runner import Tensors
from blockc.bundle.signature import MASK
from blockc.runtime.arguments import token_ids
from blockc.runtime.embeddings import checked_dimensions, shortened
from blockc.runtime.engine import SCORES
from blockc.runtime.inputs import prepare_inputs, right_padded
from blockc.runtime.text import require_tokenizer
from blockc.serving.service import MAX_ROWS, Body, Call, Refusal, json_response, parsed, require_at_most

MAX_TEXT = 2**20  # in characters or token ids


class TextRequest(Body):
    model: str | None = None
    truncate: bool | None = None
    user: str | None = None

    def may_truncate(self, call: Call) -> bool:
        return call.service.truncate_by_default if self.truncate is None else self.truncate


class _Embeddings(TextRequest):
    input: Any
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    model_token_ids: bool = False


class _Document(Body):
    text: str


class _Rerank(TextRequest):
    query: str
    documents: Annotated[list[str | _Document], Field(min_length=1, fail_fast=True)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False


def texts_or_ids(name: str, given: Any) -> list[str] | list[list[int]]:
    """OpenAI's four forms: a string, a list of ids, or a list of either."""
    is_one = isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int)
    items = [given] if is_one else given
    if not (isinstance(items, list) and items and {*map(type, items)} in ({str}, {list})):
        cause = f"`{name}` must be a string, a list of token ids, or a list of either that is not empty"
        raise Refusal(400, cause)
    require_at_most(len(items), MAX_ROWS, f"items in `{name}`")
    require_at_most(max(map(len, items)), MAX_TEXT, f"characters or ids in one item of `{name}`")
    if isinstance(items[0], list) and not all(row and {*map(type, row)} == {int} for row in items):
        raise Refusal(400, f"each list in `{name}` must hold token ids, and at least one")
    return items


async def embeddings(call: Call) -> Response:
    service = call.service
    manifest = service.engine.bundle.manifest
    if "sentence_embedding" not in service.signature.outputs or not _reads_ids(call):
        raise Refusal(400, f"`{service.name}` makes no embeddings of text; that takes `head.kind: pooling`")

    def read() -> tuple[_Embeddings, list[Tensors]]:
        request = parsed(_Embeddings, call.body)
        checked_dimensions(manifest, request.dimensions)
        items = texts_or_ids("input", request.input)
        return request, _batches(call, request, "input", items, request.prompt_name)

    def answer() -> Response:
        encode = _base64 if request.encoding_format == "base64" else lambda vector: vector.tolist()
        kept = shortened(manifest, vectors, request.dimensions)
        data = [{"object": "embedding", "index": i, "embedding": encode(x)} for i, x in enumerate(kept)]
        model = request.model or service.name
        return json_response({"object": "list", "model": model, "data": data, "usage": usage})

    request, batches = await call.offload(read)
    vectors, usage = await _run(call, batches, "sentence_embedding")
    return await call.offload(answer, vectors.size)


async def rerank(call: Call) -> Response:
    service = call.service
    logits = service.signature.outputs.get("logits")
    if logits is None or logits.shape[1:] != (1,) or not _reads_ids(call):
        cause = f"`{service.name}` does not rerank; that takes a sequence classifier with one label"
        raise Refusal(400, cause)

    def read() -> tuple[_Rerank, list[str], list[Tensors]]:
        request = parsed(_Rerank, call.body)
        documents = [each if isinstance(each, str) else each.text for each in request.documents]
        texts_or_ids("documents", documents)
        texts_or_ids("query", request.query)
        characters = len(request.query) * len(documents)
        require_at_most(characters, 4 * MAX_TEXT, "characters of `query` in all pairs")
        pairs = [(request.query, document) for document in documents]
        return request, documents, _batches(call, request, "documents", pairs, None)

    # The query is tokenized again for each document, and the commas bound the number of documents.
    request, documents, batches = await call.offload(read, len(call.body) * call.body.count(b","))
    outputs, usage = await _run(call, batches, "logits")
    scores = SCORES[service.engine.bundle.manifest.score](outputs[:, 0])
    results = [
        {"index": at, "relevance_score": float(scores[at])}
        | ({"document": {"text": documents[at]}} if request.return_documents else {})
        for at in np.argsort(-outputs[:, 0], kind="stable")[: request.top_n].tolist()
    ]
    return json_response({"model": request.model or service.name, "results": results, "usage": usage})


def _reads_ids(call: Call) -> bool:
    return list(call.service.signature.mains.values()) == ["input_ids"]


def _batches(
    call: Call, request: TextRequest, name: str, items: Sequence[Any], prompt: str | None
) -> list[Tensors]:
    """Split the items into checked batches, so that a bad item is refused before any batch runs."""
    engine = call.service.engine
    adapter = call.service.adapter_for(request.model)
    size = engine.signature.max_batch
    starts = range(0, len(items), size)
    if isinstance(items[0], list):
        if prompt is not None:
            raise Refusal(400, "`prompt_name` applies to text, not to token ids")
        rows = [_ids(call, f"{name}[{at}]", row, request) for at, row in enumerate(items)]
        batches = [right_padded(rows[start : start + size]) for start in starts]
    else:
        tokenizer = require_tokenizer(engine.tokenizer)
        encodings = tokenizer.encode(items, prompt, request.may_truncate(call), name)
        batches = [tokenizer.padded(encodings[start : start + size]) for start in starts]
    # Only defaults can be missing, since the ids are the tokenizer's own or have been checked.
    return [
        batch
        if batch.keys() == engine.signature.inputs.keys()
        else prepare_inputs(engine.signature, batch | {"adapter": adapter})
        for batch in batches
    ]


def _ids(call: Call, name: str, row: list[int], request: TextRequest) -> np.ndarray:
    signature = call.service.signature
    tokenizer = call.service.engine.tokenizer
    opening, closing = tokenizer.frame if tokenizer else ([], [])
    is_framed = row[: len(opening)] == opening and row[len(row) - len(closing) :] == closing
    # One token alone proves little: in OpenAI's vocabulary, Llama's opening token is a quotation mark.
    are_evidently_own = is_framed and opening and closing
    are_declared_own = isinstance(request, _Embeddings) and request.model_token_ids
    if tokenizer and not (are_evidently_own or are_declared_own):
        raise Refusal(
            400,
            f"`{name}` holds token ids that may be another tokenizer's, since they lack this model's opening "
            "and closing tokens. Send text: in LangChain, pass check_embedding_ctx_length=False to "
            "OpenAIEmbeddings. If they are this model's own ids, set `model_token_ids` to true",
        )
    if (excess := len(row) - signature.max_sequence) > 0:
        if not request.may_truncate(call):
            cause = f"`{name}` is {len(row)} tokens long, and this model takes {signature.max_sequence}"
            raise Refusal(400, f"{cause}; shorten it, or set `truncate` to true")
        before, after = (len(opening), len(closing)) if is_framed else (0, 0)
        cut = before if tokenizer and tokenizer.keeps_the_end else len(row) - after - excess
        row = row[:cut] + row[cut + excess :]
    return token_ids(name, row, signature.inputs["input_ids"].below or 0)


async def _run(call: Call, batches: list[Tensors], output: str) -> tuple[np.ndarray, dict[str, int]]:
    results = [(await call.service.batcher.run(batch, [output]))[output] for batch in batches]
    tokens = sum(int(batch[MASK].sum()) for batch in batches)
    return np.concatenate(results), {"prompt_tokens": tokens, "total_tokens": tokens}


def _base64(vector: np.ndarray) -> object:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()

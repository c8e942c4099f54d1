"""OpenAI's route for embeddings."""

import base64
from typing import Any, Literal

import numpy as np
from starlette.responses import Response

from blockc.runtime.embeddings import checked_dimensions, first_channels
from blockc.runtime.text import Encoded
from blockc.serving import texts
from blockc.serving.service import Call, Refusal, Service, json_response, parsed


class _Embeddings(texts.TextRequest):
    input: Any
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    model_token_ids: bool = False


async def embeddings(call: Call) -> Response:
    service = call.service
    manifest = service.engine.bundle.manifest
    texts.require_an_embedder(service)

    def read() -> tuple[_Embeddings, list[Encoded]]:
        request = parsed(_Embeddings, call.body)
        checked_dimensions(manifest, request.dimensions)
        items = texts.texts_or_ids("input", request.input)
        if isinstance(items[0], list) and service.engine.tokenizer and not request.model_token_ids:
            _require_own_ids(service, items)
        return request, texts.encode(call, request, "input", items, request.prompt_name)

    def answer() -> Response:
        encode = _base64 if request.encoding_format == "base64" else lambda vector: vector.tolist()
        kept = first_channels(manifest, vectors, request.dimensions)
        data = [{"object": "embedding", "index": i, "embedding": encode(x)} for i, x in enumerate(kept)]
        model = request.model or service.name
        return json_response(
            {"object": "list", "model": model, "data": data, "usage": texts.usage_of(encodings)}
        )

    request, encodings = await call.offload(read)
    vectors = await texts.run(call, request, encodings, "sentence_embedding")
    return await call.offload(answer, vectors.size)


def _require_own_ids(service: Service, rows: list[Any]) -> None:
    for at, row in enumerate(rows):
        # One token alone proves little: in OpenAI's vocabulary, Llama's opening token is a quotation mark.
        if not all(texts.frame_of(service, row)):
            raise Refusal(
                400,
                f"`input[{at}]` holds token ids that may be another tokenizer's, since they lack this "
                "model's opening and closing tokens. Send text: in LangChain, pass "
                "check_embedding_ctx_length=False to OpenAIEmbeddings. "
                "If they are this model's own ids, set `model_token_ids` to true",
            )


def _base64(vector: np.ndarray) -> object:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()

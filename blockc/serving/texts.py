"""What the routes that read texts share: checking, tokenizing and running them."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from blockc.bundle.signature import SEQUENCE
from blockc.runtime.arguments import adapter_ids, token_ids
from blockc.runtime.text import Encoded, require_tokenizer
from blockc.serving.service import MAX_ROWS, Body, Call, Refusal, Service, Unreadable, require_at_most

MAX_TEXT = 2**20  # in characters or token ids


class TextRequest(Body):
    model: str | None = None
    truncate: bool | None = None
    user: str | None = None
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None

    def may_truncate(self, call: Call) -> bool:
        return call.service.truncate_by_default if self.truncate is None else self.truncate

    @property
    def dropped_side(self) -> Literal["left", "right"] | None:
        """The side that truncation cuts, if the request says."""
        return None


def reads_ids(service: Service) -> bool:
    return service.signature.mains == {SEQUENCE: "input_ids"}


def embeds(service: Service) -> bool:
    return "sentence_embedding" in service.signature.outputs and reads_ids(service)


def require_an_embedder(service: Service, status: int = 400) -> None:
    if not embeds(service):
        raise Refusal(
            status, f"`{service.name}` makes no embeddings of text; that takes `head.kind: pooling`"
        )


def label_count(service: Service) -> int:
    """Of a classifier of whole texts. Any other model has none."""
    logits = service.signature.outputs.get("logits")
    return int(logits.shape[1]) if logits and not logits.per_token and reads_ids(service) else 0


def texts_or_ids(name: str, given: Any) -> list[str] | list[list[int]]:
    """OpenAI's four forms: a string, a list of ids, or a list of either."""
    is_one = isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int)
    items = [given] if is_one else given
    if not (isinstance(items, list) and {*map(type, items)} in ({str}, {list})):
        cause = f"`{name}` must be a string, a list of token ids, or a list of either that is not empty"
        raise (Unreadable if items == [] else Refusal)(400, cause)
    require_at_most(len(items), MAX_ROWS, f"items in `{name}`")
    require_at_most(max(map(len, items)), MAX_TEXT, f"characters or ids in one item of `{name}`")
    if isinstance(items[0], list) and not all(row and {*map(type, row)} == {int} for row in items):
        raise Refusal(400, f"each list in `{name}` must hold token ids, and at least one")
    return items


def pairs_of(query: str, name: str, documents: list[str]) -> list[tuple[str, str]]:
    texts_or_ids(name, documents)
    texts_or_ids("query", query)
    require_at_most(len(query) * len(documents), 4 * MAX_TEXT, "characters of `query` in all pairs")
    return [(query, document) for document in documents]


def size_of_pairs(call: Call) -> int:
    """For `offload`. The query is tokenized once for each document, and a comma precedes each document."""
    return len(call.body) * call.body.count(b",")


def encode(
    call: Call, request: TextRequest, name: str, items: Sequence[Any], prompt: str | None = None
) -> list[Encoded]:
    """Each item is a string, a pair as a tuple, or a list of ids. All are checked before any runs."""
    tokenizer = call.service.engine.tokenizer
    if tokenizer and request.dropped_side:
        tokenizer = tokenizer.cutting_on(request.dropped_side)
    if not isinstance(items[0], list):
        return require_tokenizer(tokenizer).encode(items, prompt, request.may_truncate(call), name)
    if prompt is not None:
        raise Refusal(400, "`prompt_name` applies to text, not to token ids")
    drops_the_start = tokenizer.keeps_the_end if tokenizer else request.dropped_side == "left"
    return [_ids(call, request, f"{name}[{at}]", row, drops_the_start) for at, row in enumerate(items)]


def frame_of(service: Service, row: list[int]) -> tuple[int, int]:
    """How many of the model's opening and closing tokens the row has: all of them, or none."""
    opening, closing = service.engine.tokenizer.frame if service.engine.tokenizer else ([], [])
    is_framed = row[: len(opening)] == opening and row[len(row) - len(closing) :] == closing
    return (len(opening), len(closing)) if is_framed else (0, 0)


def _ids(call: Call, request: TextRequest, name: str, row: list[int], drops_the_start: bool) -> Encoded:
    signature = call.service.signature
    if (excess := len(row) - signature.max_sequence) > 0:
        if not request.may_truncate(call):
            cause = f"`{name}` is {len(row)} tokens long, and this model takes {signature.max_sequence}"
            raise Refusal(400, f"{cause}; shorten it, or set `truncate` to true")
        before, after = frame_of(call.service, row)
        cut = before if drops_the_start else len(row) - after - excess
        row = row[:cut] + row[cut + excess :]
    token_ids(name, row, signature.inputs["input_ids"].below or 0)
    return Encoded(row)


async def run(call: Call, request: TextRequest, encodings: Sequence[Encoded], output: str) -> np.ndarray:
    service = call.service
    name = service.adapter_for(request.model)
    adapter = int(adapter_ids(service.signature.adapters, name, 1)[0]) if name else 0
    return await service.texts.run(encodings, adapter, output)


def usage_of(encodings: Sequence[Encoded]) -> dict[str, int]:
    tokens = sum(map(len, encodings))
    return {"prompt_tokens": tokens, "total_tokens": tokens}

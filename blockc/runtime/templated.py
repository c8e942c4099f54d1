"""Texts that a model embeds or scores through its chat template, as sentence-transformers sends them."""

from itertools import takewhile

from blockc.runtime.chat import Variables
from blockc.runtime.conversations import ConversationEncoder

Item = str | tuple[str, str]


def as_messages(item: Item, prompt: str = "") -> list[dict[str, str]]:
    contents = {"user": item} if isinstance(item, str) else {"query": item[0], "document": item[1]}
    contents = ({"system": prompt} if prompt else {}) | contents
    return [{"role": role, "content": content} for role, content in contents.items()]


def closing_ids(
    encoder: ConversationEncoder, name: str, like: Item, prompt: str, variables: Variables = None
) -> list[int]:
    """What the template writes after the last text. A model reads its answer there, so a cut must keep it."""
    first, second = (
        encoder.ids(
            name, as_messages(filler if isinstance(like, str) else (filler, filler), prompt), variables
        )
        for filler in ("0", "1 2 3 4")
    )
    from_the_end = zip(reversed(first), reversed(second), strict=False)
    return [same for same, _ in takewhile(lambda ids: ids[0] == ids[1], from_the_end)][::-1]

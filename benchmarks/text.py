"""Real text that no calibration has seen: the prose of Python's language reference."""

import re
from functools import cache
from pydoc_data.topics import topics


def paragraphs() -> list[str]:
    every = (each for name in sorted(topics) for each in topics[name].split("\n\n"))
    prose = dict.fromkeys(
        " ".join(each.split()) for each in every if len(each) > 200 and not each.startswith(" ")
    )
    return list(prose)[::2]


@cache
def sentences() -> list[str]:
    """Of 3 to 60 words."""
    parts = (each for text in paragraphs() for each in re.split(r"(?<=[.!?]) +", text))
    return [each for each in parts if 3 <= len(each.split()) <= 60 and len(each) < 400]

"""Real text that no calibration has seen: the prose of Python's language reference."""

from pydoc_data.topics import topics


def paragraphs() -> list[str]:
    every = (each for name in sorted(topics) for each in topics[name].split("\n\n"))
    prose = dict.fromkeys(
        " ".join(each.split()) for each in every if len(each) > 200 and not each.startswith(" ")
    )
    return list(prose)[::2]

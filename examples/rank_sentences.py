"""Rank sentences by their likeness to a question.

Run `blockc compile specs/minilm.yaml`, then this with `build/minilm`.
"""

import sys

import numpy as np

import blockc

QUESTION = "How do I make my model answer faster?"
SENTENCES = [
    "The recipe calls for two cups of flour and a pinch of salt.",
    "Compiling a neural network cuts the time that each prediction takes.",
    "Penguins cannot fly, but they are excellent swimmers.",
    "Dropping padded tokens speeds up a model's inference.",
    "The train to Lisbon leaves at nine.",
]


def main(bundle: str = "build/minilm") -> None:
    question, *sentences = blockc.load(bundle).embed([QUESTION, *SENTENCES])
    print(QUESTION)
    for score, sentence in sorted(zip(np.dot(sentences, question), SENTENCES, strict=True), reverse=True):
        print(f"  {score:6.3f}  {sentence}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Rank sentences by their likeness to a question.

Needs `pip install tokenizers`. Run `blockc compile specs/minilm.yaml`, then this with `build/minilm`.
"""

import sys

import numpy as np
from tokenizers import Tokenizer

import blockc

QUESTION = "How do I make my model answer faster?"
SENTENCES = [
    "The recipe calls for two cups of flour and a pinch of salt.",
    "Compiling a neural network cuts the time that each prediction takes.",
    "Penguins cannot fly, but they are excellent swimmers.",
    "Dropping padded tokens speeds up a model's inference.",
    "The train to Lisbon leaves at nine.",
]


def embed(engine: blockc.Engine, texts: list[str]) -> np.ndarray:
    weights = engine.bundle.manifest.weights
    tokenizer = Tokenizer.from_pretrained(weights.source, revision=weights.revision)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(engine.signature.max_sequence)
    rows = tokenizer.encode_batch(texts)
    outputs = engine.run(
        input_ids=[row.ids for row in rows], attention_mask=[row.attention_mask for row in rows]
    )
    return outputs["sentence_embedding"]


def main(bundle: str = "build/minilm") -> None:
    question, *sentences = embed(blockc.load(bundle), [QUESTION, *SENTENCES])
    print(QUESTION)
    for score, sentence in sorted(zip(np.dot(sentences, question), SENTENCES, strict=True), reverse=True):
        print(f"  {score:6.3f}  {sentence}")


if __name__ == "__main__":
    main(*sys.argv[1:])

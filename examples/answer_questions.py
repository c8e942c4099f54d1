"""Answers questions from a passage, and shows where each answer stands.

blockc import distilbert/distilbert-base-cased-distilled-squad -o squad.yaml
blockc compile squad.yaml
python examples/answer_questions.py build/squad
"""

import sys

import blockc

PARAGRAPHS = [
    "The lighthouse at Point Reyes was built in 1870, on a ledge 275 feet above the Pacific Ocean.",
    "Its lens was made in France, and weighs about three tons. The Coast Guard retired the light in 1975.",
]
QUESTIONS = ["When was the lighthouse built?", "Where was the lens made?", "Who retired the light?"]


def main(bundle: str) -> None:
    engine = blockc.load(bundle)
    for question in QUESTIONS:
        # A model reads a few hundred tokens at a time, so each paragraph is asked by itself.
        spans = engine.answer([(question, paragraph) for paragraph in PARAGRAPHS])
        best = max(range(len(spans)), key=lambda at: spans[at].score)
        span = spans[best]
        print(f"{question} {span.text}  (paragraph {best + 1}, characters {span.start} to {span.end})")


if __name__ == "__main__":
    main(sys.argv[1])

"""Compiles the grammar on standard input, as a process of its own: `python grammar_trial.py SECONDS`.

llguidance cannot be interrupted. Some short schemas keep it busy for minutes, and others overflow its stack,
which would end the service. So each new schema is tried here first.
"""

import signal
import sys
import threading

# A quarter of the smallest stack on which the real compile may run.
_STACK_BYTES = 2**19


def main() -> None:
    from llguidance import LLMatcher, LLTokenizer

    grammar = sys.stdin.read()
    if hasattr(signal, "setitimer"):  # it counts CPU time, so a busy machine fails no schema
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(
        target=lambda: LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
    ).start()


if __name__ == "__main__":
    main()

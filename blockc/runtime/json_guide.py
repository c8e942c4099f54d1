"""Holds an answer to a JSON schema: llguidance says which tokens may come next."""

import copy
import json
import re
import subprocess
import sys
from collections.abc import Collection
from functools import lru_cache
from typing import Self

import numpy as np
import tokenizers

from blockc.errors import InputError
from blockc.runtime import grammar_trial

_COMPILE_SECONDS = 1
_END = "<|end of the JSON|>"
# With free whitespace, a small model may write nothing else. This replaces any settings in the schema,
# which could ask the library to pass over the keywords that it does not implement.
_FORMAT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class JsonVocabulary:
    """A tokenizer's tokens as bytes, in the trie that llguidance walks."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, vocab: int) -> None:
        """`vocab` is the width of the logits."""
        import llguidance  # most services never need it

        # The library needs a token that ends a value. A model may have none, so it gets one of its own.
        own = tokenizers.Tokenizer.from_str(tokenizer.to_str())
        own.no_truncation()
        own.add_special_tokens([_END])
        self.vocab = vocab
        self.end: int = own.get_vocab()[_END]
        try:
            self.trie = llguidance.LLTokenizer(own.to_str(), max(vocab, self.end + 1), self.end)
        except ValueError as error:
            cause = (
                f"`response_format` needs a tokenizer that can spell any byte, and this one cannot: {error}"
            )
            raise InputError(cause, "remove it") from None


@lru_cache(256)
def _require_a_quick_compile(grammar: str) -> None:
    command = [sys.executable, "-P", grammar_trial.__file__, str(_COMPILE_SECONDS)]
    try:
        subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=30, check=True)
    except subprocess.SubprocessError:
        cause = f"the schema nests too deeply, or takes over {_COMPILE_SECONDS} second to compile"
        raise InputError(cause, "simplify it") from None


class JsonGuide:
    """The state of one answer."""

    def __init__(self, schema: str, vocabulary: JsonVocabulary, stop_ids: Collection[int]) -> None:
        from llguidance import LLMatcher, LLParserLimits

        self._vocabulary = vocabulary
        self._stop_ids = list(stop_ids)
        options = json.dumps(json.loads(schema) | {"x-guidance": _FORMAT})
        # Forcing would run the tokenizer on fixed text, which turns a spelled control token into that token.
        grammar = LLMatcher.grammar_from_lark(f'%llguidance {{"no_forcing": true}}\nstart: %json {options}')
        _require_a_quick_compile(grammar)
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(vocabulary.trie, grammar, log_level=0, limits=limits)
        self.allowed()  # some faults show only in the first mask
        self._require_no_error()

    def fork(self) -> Self:
        """For another answer, without compiling the schema again."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def allowed(self) -> np.ndarray:
        """For each token, whether it may come next. After a failure all may, and `accept` reports it."""
        mask: np.ndarray = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        mask[self._vocabulary.end] = False
        mask[self._stop_ids] = self._matcher.is_accepting()
        mask = mask[: self._vocabulary.vocab]
        self._is_stuck = not mask.any()
        return np.ones_like(mask) if self._is_stuck else mask

    def accept(self, token: int) -> None:
        if token not in self._stop_ids:
            self._matcher.consume_token(token)
        self._require_no_error()

    @property
    def is_complete(self) -> bool:
        """A number could go on, so it waits for the model's stop token, if there is one."""
        return self._matcher.is_stopped() or (not self._stop_ids and self._matcher.is_accepting())

    def _require_no_error(self) -> None:
        if self._matcher.is_error() or self._is_stuck:
            reason = (
                self._matcher.get_error().partition("\n")[0] or "the model has no token that it allows next"
            )
            reason = re.sub(r"^at .*?failed to compile JSON schema: ", "", reason)
            raise InputError(f"the schema cannot be used: {reason}", "correct or simplify it")

"""Jinja's sandbox, which reaches no file or module, with bounds on time and memory as well.

Chat templates and the expressions of family files are untrusted, so they run in this sandbox.
"""

import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from functools import wraps
from typing import Any

from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 2
MAX_SIZE = 2**23
"""The largest size of any value, in characters or items."""
_MAX_BITS = 4096
_MAX_WIDTH = 4096
"""The largest number that a function which pads or repeats may be given."""
_TAKE_A_WIDTH = "batch center expandtabs indent ljust rjust round slice to_bytes tojson zfill"
_WIDE_FORMAT = re.compile(r"[%:][^%{}a-zA-Z]*(\d{5}|\*|\{)")
_BOUNDED, _WEIGHED, _TIMED = "blockc_bounded", "blockc_weighed", "blockc_timed"

_running = threading.local()


@contextmanager
def time_limit() -> Iterator[None]:
    """Limits the CPU time that this thread spends compiling or running in a `BoundedSandbox`."""
    _running.deadline = time.thread_time() + MAX_SECONDS
    yield


class BoundedSandbox(ImmutableSandboxedEnvironment):
    """Use within `time_limit`. A step cannot be interrupted, so steps that could be huge are refused."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self, filters: Mapping[str, Callable[..., Any]] | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        del self.globals["lipsum"]
        unguarded = self.filters | dict(filters or {})
        self.filters = {name: _guarded(name, function) for name, function in unguarded.items()}
        self.filters |= {_BOUNDED: _bounded, _WEIGHED: _weighed, _TIMED: _timed}

    def from_string(self, source: str | nodes.Template, *arguments: Any, **options: Any) -> Any:
        tree = _Guards().visit(self.parse(source) if isinstance(source, str) else source)
        return super().from_string(tree.set_environment(self), *arguments, **options)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        kept = []
        size = 0
        for piece in pieces:
            size += len(piece)
            _require(size)
            kept.append(piece)
        return "".join(kept)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1:
            _require(right * left.bit_length(), _MAX_BITS)
        for items, count in ((left, right), (right, left)) if operator == "*" else ():
            if isinstance(items, Sized) and isinstance(count, int):
                _require(count * _weight(items))
        if operator == "%":
            _require_small_result("format", [left, right])
        return _bounded(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if (name := getattr(function, "__name__", "")) == "join":
            arguments = tuple(map(list, arguments))
        _require_small_result(name, [owner, *arguments, *options.values()])
        return _bounded(super().call(context, function, *arguments, **options))


class _Guards(NodeTransformer):
    """Puts a filter around each loop's items, and around each value that syntax alone can make grow."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, _TIMED)
        if isinstance(node, nodes.Concat):
            return _filtered(node, _BOUNDED)
        is_literal = isinstance(node, nodes.List | nodes.Dict | nodes.Tuple)
        return _filtered(node, _WEIGHED) if is_literal and getattr(node, "ctx", "load") == "load" else node


def _filtered(node: Any, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _require(size: int, most: int = MAX_SIZE) -> None:
    if size > most:
        raise SecurityError("it computes a value that is too large")
    if time.thread_time() > _running.deadline:
        raise SecurityError(f"it takes over {MAX_SECONDS} seconds")


def _bounded(value: Any) -> Any:
    if isinstance(value, int):
        _require(value.bit_length(), _MAX_BITS)
    else:
        _require(len(value) if isinstance(value, str | bytes | list | tuple) else 0)
    return value


def _weighed(value: Any) -> Any:
    _weight(value)
    return value


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _require(0)
        yield item


def _weight(value: Any) -> int:
    """About the length of the value's text. A list may hold one large value many times over."""
    weight = 0
    pending = [value]
    while pending:
        item = pending.pop()
        weight += len(item) if isinstance(item, str | bytes) else 1
        _require(weight)
        if isinstance(item, dict | list | tuple):
            pending += item.items() if isinstance(item, dict) else item
    return weight


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # such a filter gets a context before its value

    @wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        if name == "join":
            arguments = (*arguments[:first], list(arguments[first]), *arguments[first + 1 :])
        _require_small_result(name, [*arguments[first:], *options.values()])
        return _bounded(function(*arguments, **options))

    return guarded


def _require_small_result(name: str, operands: list[Any]) -> None:
    """Checks the filters and methods whose result can be many times the size of their operands."""
    texts = [each for each in operands if isinstance(each, str)]
    if name in _TAKE_A_WIDTH.split():
        _require(max((abs(x) for x in operands[1:] if isinstance(x, int)), default=0), _MAX_WIDTH)
    if name in ("format", "format_map") and isinstance(operands[0], str):
        fields = operands[0].count("%") + operands[0].count("{")
        _require(MAX_SIZE + 1 if _WIDE_FORMAT.search(operands[0]) else fields * _weight(operands[1:]))
    if name == "replace" and len(texts) == 3:
        _require(texts[0].count(texts[1]) * len(texts[2]))
    if name in ("join", "pprint", "string", "tojson"):
        items = sum(len(each) for each in operands if isinstance(each, list))
        _require(_weight(operands) + items * max(map(len, texts), default=0))

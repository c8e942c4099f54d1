"""Adapts an external graph's inputs and outputs to those of an engine of the spec."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from blockc.backends.runner import Runner, Tensors
from blockc.bundle.signature import MEMORY, SEQUENCE
from blockc.spec import Spec
from blockc.spec.model import LearnedPositions
from blockc.verify.comparison import SHOWN, RunFailure
from blockc.verify.external.interface import (
    CACHE_POSITIONS,
    CAUSAL_MASK,
    POSITIONS,
    SEQUENCE_FIRST,
    USES_CACHE,
    Interface,
    Port,
)
from blockc.verify.rows import POSITION_IDS

Arrays = dict[str, np.ndarray]


class IOAdapter:
    def __init__(
        self,
        graph: Runner,
        interface: Interface,
        spec: Spec,
        in_pieces: bool,
        on_call: Callable[[Tensors], None] | None = None,
    ) -> None:
        """With `in_pieces`, rows go through the graph's cache. `on_call` is shown what the graph is fed."""
        self._graph = graph
        self._interface = interface
        self._spec = spec
        self._in_pieces = in_pieces
        self._on_call = on_call
        self._signature = interface.signature
        self.device = graph.device
        self._main = interface.inputs[spec.main_input]

    def run(self, inputs: Tensors) -> Arrays:
        """Any further output that holds a vector of the model's width for each token is passed on too."""
        real = self._signature.mask(inputs) == 1
        # A cache cannot be continued behind padding.
        is_alone = self._in_pieces and not real[:, -1].all()
        fixed = self._main.size(0)
        size = 1 if is_alone else fixed or len(real)
        parts = []
        for start in range(0, len(real), size):
            rows = np.arange(start, min(start + size, len(real)))
            chosen = {name: x[np.resize(rows, fixed or len(rows))] for name, x in inputs.items()}
            end = 1 + int(np.flatnonzero(real[start]).max()) if is_alone else real.shape[1]
            parts.append({name: x[: len(rows)] for name, x in self._run_batch(chosen, end).items()})
        shared = [name for name in parts[0] if all(name in part for part in parts)]
        return {name: np.concatenate([part[name] for part in parts]) for name in shared}

    def _run_batch(self, inputs: Tensors, end: int) -> Arrays:
        real = self._signature.mask(inputs) == 1
        outputs: Arrays = {}
        caches = {port.name: self._empty_cache(port, len(real)) for port, _ in self._interface.caches}
        for start, stop in pairwise(self._cuts(real, end)):
            feed = {
                port.name: self._graph_input(role, port, inputs, start, stop)
                for role, port in self._interface.inputs.items()
            } | caches
            if self._on_call:
                self._on_call(feed)
            found = self._graph.run(feed)
            caches = {port.name: found.pop(present) for port, present in self._interface.caches}
            for role, port in self._interface.outputs.items():
                self._store_output(role, port, found.pop(port.name), outputs, real.shape, slice(start, stop))
            for name, value in found.items():
                for axis in self._signature.masks or [SEQUENCE]:
                    whole = self._signature.mask(inputs, axis) == 1
                    part = slice(start, stop) if axis == SEQUENCE else slice(None)
                    if (tokens := self._by_token(value, whole[:, part])) is not None:
                        shape = *whole.shape, self._spec.width
                        outputs.setdefault(f"{axis}:{name}", np.zeros(shape, np.float32))[:, part] = tokens
        return outputs

    def _cuts(self, real: np.ndarray, end: int) -> Sequence[int]:
        """The token positions at which each call to the graph starts and ends."""
        if self._interface.caches and self._main.size(1) == 1:
            return range(end + 1)
        if not self._in_pieces:
            return 0, end
        can_batch = len(real) == 1 or self._interface.continues_batches
        several = [(end - 2) // 2] if can_batch and USES_CACHE not in self._interface.inputs else []
        earliest = 1 + int(real.argmax(axis=1).max())
        return sorted({0, end, *(cut for cut in [*several, end - 3, end - 2, end - 1] if cut >= earliest)})

    def _empty_cache(self, port: Port, batch: int) -> np.ndarray:
        number = re.search(r"\d+", port.name)
        layer = min(int(number[0]) if number else 0, len(self._spec.layers) - 1)
        attention = self._spec.layers[layer].attention
        usual = (2, batch, attention.kv_heads, 0, attention.head_size)[-len(port.shape) :]
        return np.zeros([size or own for size, own in zip(port.shape, usual, strict=True)], port.dtype)

    def _graph_input(self, role: str, port: Port, inputs: Tensors, start: int, stop: int) -> np.ndarray:
        signature = self._signature
        real = signature.mask(inputs)[:, :stop] == 1
        if role == signature.masks.get(SEQUENCE):
            has_queries = len(port.shape) > 2 and port.shape[-2] != 1
            x = _mask(port, real[:, None] & self._pair_mask(start, stop) if has_queries else real)
        elif role == signature.masks.get(MEMORY):
            x = _mask(port, inputs[role] == 1)
        elif role == CAUSAL_MASK:
            form = port.form if port.options else "additive" if port.dtype.kind == "f" else "padding"
            x = _in_form(port, form, self._pair_mask(start, stop))
            x = x.reshape([1] * (len(port.shape) - 2) + [-1, stop])
        elif role == POSITIONS:
            encoding = self._spec.positions
            given = inputs.get(POSITION_IDS, np.maximum(real.cumsum(axis=1) - 1, 0))
            x = given[:, start:stop] + (encoding.offset if isinstance(encoding, LearnedPositions) else 0)
            x = x[0] if len(port.shape) == 1 else x[: port.shape[0]]
        elif role == CACHE_POSITIONS:
            x = np.arange(start, stop)
        elif role == USES_CACHE:
            x = np.full([1] * len(port.shape), start > 0)
        else:
            axes = signature.inputs[role].shape
            x = inputs[role][:, start:stop] if axes[1:2] == (SEQUENCE,) else inputs[role]
        return np.array(x.swapaxes(0, 1) if SEQUENCE_FIRST in port.options else x, port.dtype, order="C")

    def _pair_mask(self, start: int, stop: int) -> np.ndarray:
        """[queries, keys]: False where every layer hides the key, by causality or by its window."""
        behind = np.arange(start, stop)[:, None] - np.arange(stop)
        every = [layer.attention for layer in self._spec.layers]
        widest = max(stop if each.global_tokens else each.window or stop for each in every)
        is_causal = all(each.causal for each in every)
        return np.asarray((np.abs(behind) < widest) & (behind >= 0 if is_causal else True))

    def _store_output(
        self, role: str, port: Port, x: np.ndarray, outputs: Arrays, shape: tuple[int, ...], tokens: slice
    ) -> None:
        """Checks the shape of one call's output, and writes the output into `outputs`."""
        spec = self._signature.outputs[role]
        if role == "logits" and self._interface.is_last_only:
            x = x[:, None] if x.ndim == 2 else x
            tokens = slice(tokens.stop - 1, tokens.stop)
            outputs.setdefault(SHOWN + role, np.zeros(shape, bool))[:, tokens.start] = True
        x = x.swapaxes(0, 1) if SEQUENCE_FIRST in port.options and x.ndim > 1 else x
        if x.shape != (wanted := spec.sized(shape[0], tokens.stop - tokens.start)):
            raise RunFailure(f"`{port.name}` has the shape {list(x.shape)}, and should have {list(wanted)}")
        if spec.per_token:
            outputs.setdefault(role, np.zeros(spec.sized(*shape), np.float32))[:, tokens] = x
        else:
            outputs[role] = x

    def _by_token(self, x: object, real: np.ndarray) -> np.ndarray | None:
        """`x` as [batch, sequence, width], or None unless it holds a hidden state for each token."""
        width = self._spec.width
        if not (isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.shape[-1:] == (width,)):
            return None
        is_first = SEQUENCE_FIRST in self._main.options
        if x.shape[:-1] == real.shape[::-1] and (is_first or x.shape[:-1] != real.shape):
            return x.swapaxes(0, 1)
        if x.size == real.size * width:
            return x.reshape(*real.shape, width)
        if x.size == real.sum() * width:  # packed
            tokens = np.zeros((*real.shape, width), np.float32)
            tokens[real] = x.reshape(-1, width)
            return tokens
        return None


def _mask(port: Port, attended: np.ndarray) -> np.ndarray:
    if port.form == "lengths":
        return np.asarray(attended.sum(axis=1))
    x = _in_form(port, port.form, attended)
    return x.reshape(len(x), *[1] * (len(port.shape) - x.ndim), *x.shape[1:])


def _in_form(port: Port, form: str, attended: np.ndarray) -> np.ndarray:
    if form == "additive":
        return np.where(attended, 0, -1e4 if port.is_fp16 else -1e9)
    return ~attended if form == "padding" else attended

"""The numbers that every stand-in gives: those of blockc's interpreter, on the CPU."""

import hashlib
import math
import threading

import torch

from blockc.verify.executor import Executor
from tests.stand_ins.driver import DRIVER

_MAX_REMEMBERED_BYTES = 2**28


class Interpreter(Executor):
    """It remembers its answers, because a check on a GPU repeats every probe several times."""

    def __init__(self, model, extra_outputs=()):
        super().__init__(model, extra_outputs)
        self._answers = {}
        self._lock = threading.Lock()

    def compute(self, inputs):
        """Tensors by name, in and out, in the graph's own types."""
        key = tuple((name, x.shape, hashlib.sha1(_bytes(x)).digest()) for name, x in inputs.items())
        with self._lock:
            if key not in self._answers:
                if (
                    sum(x.nbytes for each in self._answers.values() for x in each.values())
                    > _MAX_REMEMBERED_BYTES
                ):
                    self._answers.clear()
                self._answers[key] = self._evaluate({name: x.clone() for name, x in inputs.items()})
            return self._answers[key]


def _bytes(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy()


def device_tensor(address, shape, dtype, name):
    memory = DRIVER.memory(address, math.prod(shape) * dtype.itemsize, f"`{name}`")
    return torch.frombuffer(memory, dtype=dtype).view(tuple(shape))

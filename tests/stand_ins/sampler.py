"""The sampler's kernels. Their PTX gives the parameters, and Triton's interpreter runs their source."""

import ctypes
import hashlib
import re

import torch

from blockc.backends.cuda import sampler_compiler, sampling_kernels
from tests.stand_ins.driver import require
from tests.stand_ins.interpreter import device_tensor
from tests.support.triton_interpreter import interpret

_remembered = {}
_MAX_REMEMBERED = 256


def launch(ptx, name, grid, block, parameters):
    """Reads the parameters now, as the driver does, and returns the work for the stream."""
    threads = int(re.search(r"\.reqntid (\d+)", ptx)[1])
    require(block == (threads, 1, 1), f"`{name}` needs blocks of {threads} threads")
    kinds = [getattr(ctypes, f"c_uint{bits}") for bits in re.findall(r"\.param \.u(\d+)", ptx)]
    pointers = (ctypes.c_void_p * len(kinds)).from_address(parameters)
    logits, draws, weights, chosen, vocab, *_ = (
        kind.from_address(pointer).value for kind, pointer in zip(kinds, pointers, strict=True)
    )
    rows = grid[0]

    def work():
        tensors = [
            device_tensor(logits, (rows, vocab), torch.float32, "logits"),
            device_tensor(draws, (rows, 4), torch.float64, "draws"),
            device_tensor(weights, (rows, 2, vocab), torch.int64, "weights"),
            device_tensor(chosen, (rows,), torch.int64, "chosen"),
        ]
        with torch._C.DisableTorchFunction():
            # Every load checks the sampler on the same logits.
            key = name, grid, *(hashlib.sha1(x.numpy()).digest() for x in tensors)
            if key not in _remembered:
                if len(_remembered) > _MAX_REMEMBERED:
                    _remembered.clear()
                tile = sampler_compiler.KERNELS[name].tile
                interpret(getattr(sampling_kernels, name), grid, *tensors, vocab, tile)
                _remembered[key] = [x.clone() for x in tensors[2:]]
            for tensor, result in zip(tensors[2:], _remembered[key], strict=True):
                tensor.copy_(result)

    return work

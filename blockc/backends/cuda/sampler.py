"""Chooses tokens on the GPU, so that a step brings back ids in place of logits."""

import ctypes
import logging
from typing import NamedTuple

import numpy as np

from blockc.backends.cuda.driver import Kernel, find_gpu
from blockc.backends.cuda.sampler_format import StoredSampler
from blockc.backends.runner import Sampler
from blockc.bundle.folder import Bundle
from blockc.bundle.manifest import SAMPLER
from blockc.bundle.signature import DECODE, Entry
from blockc.bundle.summary import SAMPLES_ON_THE_HOST


class Addresses(NamedTuple):
    """Of the kernels' tensors, which `sampling_kernels` describes."""

    logits: int
    draws: int
    weights: int
    chosen: int


def scratch_shape(rows: int, vocab: int) -> tuple[int, int, int]:
    return rows, 2, vocab


class GpuSampler(Sampler):
    def __init__(self, stored: StoredSampler) -> None:
        self._gpu = find_gpu()
        self._kernels = [(each, Kernel(self._gpu, each.ptx, each.name)) for each in stored.kernels]

    def enqueue(self, stream: int, addresses: Addresses, rows: int, vocab: int) -> None:
        arguments = [*map(ctypes.c_uint64, addresses), ctypes.c_int32(vocab)]
        with self._gpu.current():
            for stored, kernel in self._kernels:
                grid = rows, -(-vocab // (stored.tokens_per_block or vocab))
                unused = [ctypes.c_uint64(0)] * (stored.parameters - len(arguments))
                kernel.launch(stream, grid, stored.threads, stored.shared_bytes, [*arguments, *unused])

    def choose(self, logits: np.ndarray, draws: np.ndarray) -> np.ndarray:
        gpu = self._gpu
        chosen = gpu.empty(logits.shape[:1], "<i8")
        scratch = gpu.empty(scratch_shape(*logits.shape), "<i8")
        tensors = gpu.upload(logits), gpu.upload(draws), scratch, chosen
        with gpu.default_stream() as stream:
            self.enqueue(stream, Addresses(*(x.address for x in tensors)), *logits.shape)
        return gpu.download(chosen)


def load_sampler(bundle: Bundle, entry: Entry) -> GpuSampler | None:
    """None unless the entry decodes and the bundle has the kernels."""
    if entry != bundle.manifest.entries.get(DECODE):
        return None
    if bundle.manifest.lacks_sampler:
        logging.getLogger("blockc").warning("%s: %s", bundle.path, SAMPLES_ON_THE_HOST)
        return None
    return GpuSampler(StoredSampler.model_validate_json((bundle.path / SAMPLER).read_bytes()))

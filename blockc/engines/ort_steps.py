"""Runs a step graph on ONNX Runtime, with each cache bound as an input and as an output."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockc.engines import BoundCache, Step, Tensors
from blockc.engines.dlpack import address_of
from blockc.engines.ort_library import run_binding

_DTYPES = {"tensor(float)": "fp32", "tensor(float16)": "fp16", "tensor(bfloat16)": "bf16"}
# ONNX's numbers for the types, since NumPy has no bf16.
_ELEMENT_TYPES = {"fp32": 1, "fp16": 10, "bf16": 16}


def input_dtypes(session: Any) -> dict[str, str]:
    return {each.name: _DTYPES[each.type] for each in session.get_inputs() if each.type in _DTYPES}


def bind_caches(session: Any, caches: Sequence[BoundCache], device: str) -> Step:
    dtypes, binding = input_dtypes(session), session.io_binding()
    presents = {cache.present for cache in caches}
    names = [output.name for output in session.get_outputs() if output.name not in presents]
    for name in names:  # first, so that they lead the binding's list
        binding.bind_output(name)
    for past, present, buffer in caches:
        memory = device, 0, _ELEMENT_TYPES[dtypes[past]], buffer.shape, address_of(buffer)
        binding.bind_input(past, *memory)
        if present:
            binding.bind_output(present, *memory)

    def step(inputs: Tensors, _kept_alive: object = caches) -> dict[str, np.ndarray]:
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for name in names:  # anew, or the last step's result would be overwritten
            binding.bind_output(name)
        run_binding(session, binding)
        results = binding.get_outputs_as_ortvaluevector()
        return {name: results[index].numpy() for index, name in enumerate(names)}

    return step

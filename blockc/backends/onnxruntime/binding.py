"""Runs `decode` on ONNX Runtime's CPU provider, with each cache bound as an input and as an output."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockc.backends.onnxruntime.library import run_binding
from blockc.backends.runner import BoundCache, Step, Tensors
from blockc.bundle.signature import TOKENS
from blockc.devices import CPU


def bind_caches(session: Any, caches: Sequence[BoundCache]) -> Step:
    binding = session.io_binding()
    presents = {cache.present for cache in caches}
    names = [output.name for output in session.get_outputs() if output.name not in presents]
    for name in names:  # first, so that they lead the binding's list
        binding.bind_output(name)
    for past, present, buffer in caches:
        memory = CPU, 0, buffer.dtype, buffer.shape, buffer.ctypes.data
        binding.bind_input(past, *memory)
        if present:
            binding.bind_output(present, *memory)

    held: dict[str, np.ndarray] = {}
    results: dict[str, np.ndarray] = {}

    def step(inputs: Tensors, _kept_alive: object = caches) -> dict[str, np.ndarray]:
        # The binding uses these very arrays, so a step of the same shapes binds nothing.
        if results and all(held[name].shape == x.shape for name, x in inputs.items()):
            for name, array in inputs.items():
                held[name][...] = array
            run_binding(session, binding)
            return dict(results)
        results.clear()
        for name, array in inputs.items():
            held[name] = array.copy()
            binding.bind_cpu_input(name, held[name])
        for name in names:  # anew, since their shapes may change
            binding.bind_output(name)
        run_binding(session, binding)
        values = binding.get_outputs_as_ortvaluevector()
        found = {name: values[index].numpy() for index, name in enumerate(names)}
        if inputs[TOKENS].shape[1] == 1:
            results.update((name, array.copy()) for name, array in found.items())
            for name, array in results.items():
                binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        return found

    return step

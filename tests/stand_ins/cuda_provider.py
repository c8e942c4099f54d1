"""ONNX Runtime's real CUDA provider, with the interpreter's results in place of its kernels'.

The provider places each node, checks its inputs, infers its shapes and picks its kernels. Those compute
nothing here, but the provider's host code reads integers such as lengths and indices. So it runs a copy of
the graph in which every node gets the interpreter's integers, as further inputs.

During a capture it runs the unchanged graph, and whatever it asks of the host spoils the CUDA graph.
"""

from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir
import onnxruntime
import torch

from blockc.backends.onnxruntime.cuda_runner import PROVIDER
from blockc.onnx.interpreter.table import DTYPES
from tests.stand_ins import libraries
from tests.stand_ins.driver import DRIVER, require
from tests.stand_ins.interpreter import Interpreter, device_tensor
from tests.stand_ins.proxy import Proxy

RealSession = onnxruntime.InferenceSession
_INTEGERS = {onnx_ir.DataType.INT64, onnx_ir.DataType.INT32, onnx_ir.DataType.BOOL}
_SOME_HOST_ADDRESS = 2
_GIVEN = "interpreter/"


def inference_session(graph, options, providers, *settings, **keywords):
    """In place of `onnxruntime.InferenceSession`."""
    session = RealSession(graph, options, providers, *settings, **keywords)
    if providers != [PROVIDER] or Path(graph).is_relative_to(Path(onnxruntime.__file__).parent):
        return session
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(Path(graph).parent)
    )
    stream = int(settings[0][0]["user_compute_stream"])
    return Session(
        session, graph, stream, lambda copy: RealSession(copy, options, providers, *settings, **keywords)
    )


class Session(Proxy):
    """Questions about the graph and its placement go to the session of the unchanged graph."""

    def __init__(self, unchanged, path, stream, open_session):
        super().__init__(unchanged)
        model = onnx_ir.load(path)
        onnx_ir.external_data.load_to_model(model)  # as a real session does, since the file may move
        self._integers = {
            x.name: x.dtype
            for node in model.graph
            for x in node.outputs
            if x.dtype in _INTEGERS and x.uses() and node.op_type not in ("Shape", "Size")
        }
        self._model = model
        self._stream = stream
        self._copy = open_session(_with_given_integers(path, self._integers))

    @cached_property
    def _interpreter(self):
        """Not before the first run, so that the provider is the first to judge a graph."""
        return Interpreter(self._model, list(self._integers))

    def io_binding(self):
        places = zip(self.real.get_inputs(), self.real.get_input_memory_infos(), strict=True)
        return Binding({x.name for x, place in places if place.name == "Cpu"})

    def run_with_iobinding(self, binding, options):
        with DRIVER.lock:
            DRIVER.calls["run_with_iobinding"] += 1
            if capture := DRIVER.stream(self._stream).capture:
                self._record(binding, options, capture)
                return
            DRIVER.catch_up(self._stream)
            before = binding.read()
            results = self._interpreter.compute(before)
            real = binding.for_session(self._copy)
            for name in self._integers:
                real.bind_cpu_input(_GIVEN + name, results[name].contiguous().numpy())
            self._copy.run_with_iobinding(real, options)  # it checks the outputs' shapes too
            binding.write(results)

    def _record(self, binding, options, capture):
        real = binding.for_session(self.real)
        with libraries.watching_the_runtime(is_capturing=True) as counts:
            self.real.run_with_iobinding(real, options)
        capture.is_valid &= not counts["waits"]
        capture.sources += [_SOME_HOST_ADDRESS] * counts["uses_of_the_host"]
        interpreter = self._interpreter
        capture.work.append(lambda: binding.write(interpreter.compute(binding.read())))


class Binding:
    """Notes what is bound, for either session."""

    def __init__(self, host_inputs):
        self._inputs, self._outputs, self._on_host = {}, {}, {}
        self._host_inputs = host_inputs

    def bind_input(self, name, *memory):
        if name in self._host_inputs:  # the real one copies it at once, whatever the stream has yet to do
            self._on_host[name] = _tensor(name, *memory).numpy().copy()
        else:
            self._inputs[name] = memory

    def bind_cpu_input(self, name, array):
        self._on_host[name] = array

    def bind_output(self, name, *memory):
        self._outputs[name] = memory

    def for_session(self, session):
        real = session.io_binding()
        for bind, tensors in ((real.bind_input, self._inputs), (real.bind_output, self._outputs)):
            for name, memory in tensors.items():
                bind(name, *memory)
        for name, array in self._on_host.items():
            real.bind_cpu_input(name, array)
        return real

    def read(self):
        on_host = {name: torch.tensor(x) for name, x in self._on_host.items()}
        return on_host | {name: _tensor(name, *memory) for name, memory in sorted(self._inputs.items())}

    def write(self, results):
        for name, memory in self._outputs.items():
            bound = _tensor(name, *memory)
            require(bound.shape == results[name].shape, f"`{name}` is bound with another shape")
            bound.copy_(results[name])


def _tensor(name, device, index, element_type, shape, address):
    dtype = DTYPES[element_type] if isinstance(element_type, int) else getattr(torch, element_type.name)
    return device_tensor(address, shape, dtype, name)


def _with_given_integers(path, integers):
    model = onnx.load(path, load_external_data=False)
    for node in model.graph.node:
        node.input[:] = [_GIVEN + name if name in integers else name for name in node.input]
    for name, dtype in integers.items():
        model.graph.input.append(onnx.helper.make_tensor_value_info(_GIVEN + name, dtype, None))
    return model.SerializeToString()

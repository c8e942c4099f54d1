"""ONNX Runtime's real CUDA provider, with the interpreter's results in place of its kernels'.

The provider places each node, checks its inputs, infers its shapes and picks its kernels. Those compute
nothing here, but the provider's host code reads integers such as lengths and indices. So it runs a copy of
the graph in which every node gets the interpreter's integers, as further inputs.
"""

from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir
import onnxruntime
import torch

from blockc.backends.onnxruntime.cuda_runner import PROVIDER
from blockc.onnx.interpreter.table import DTYPES
from tests.stand_ins.driver import require
from tests.stand_ins.interpreter import Interpreter, device_tensor, write
from tests.stand_ins.proxy import Proxy

RealSession = onnxruntime.InferenceSession
_INTEGERS = {onnx_ir.DataType.INT64, onnx_ir.DataType.INT32, onnx_ir.DataType.BOOL}
_GIVEN = "interpreter/"


def inference_session(graph, options, providers, *settings, **keywords):
    """In place of `onnxruntime.InferenceSession`."""
    session = RealSession(graph, options, providers, *settings, **keywords)
    if providers != [PROVIDER] or Path(graph).is_relative_to(Path(onnxruntime.__file__).parent):
        return session
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(Path(graph).parent)
    )
    return Session(session, graph, lambda copy: RealSession(copy, options, providers, *settings, **keywords))


class Session(Proxy):
    """Questions about the graph and its placement go to the session of the unchanged graph."""

    def __init__(self, unchanged, path, open_session):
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
        self._copy = open_session(_with_given_integers(path, self._integers))

    @cached_property
    def _interpreter(self):
        """Not before the first run, so that the provider is the first to judge a graph."""
        return Interpreter(self._model, list(self._integers))

    def io_binding(self):
        return Binding(self._copy.io_binding())

    def run_with_iobinding(self, binding):
        results = self._interpreter.compute({name: read() for name, read in sorted(binding.inputs.items())})
        for name in self._integers:
            binding.real.bind_cpu_input(_GIVEN + name, results[name].contiguous().numpy())
        self._copy.run_with_iobinding(binding.real)
        for name, value in zip(binding.outputs, binding.real.get_outputs(), strict=True):
            shape = list(results[name].shape)
            require(value.shape() == shape, f"the provider makes `{name}` {value.shape()}, not {shape}")
            write(value.data_ptr(), results[name])


class Binding(Proxy):
    """A real one, which notes what is bound."""

    def __init__(self, real):
        super().__init__(real)
        self.inputs, self.outputs = {}, {}

    def bind_cpu_input(self, name, array):
        self.real.bind_cpu_input(name, array)
        copy = torch.tensor(array)  # the provider uploads it now
        self.inputs[name] = lambda: copy

    def bind_input(self, name, device, index, element_type, shape, address):
        self.real.bind_input(name, device, index, element_type, shape, address)
        self.inputs[name] = lambda: device_tensor(address, shape, DTYPES[element_type], name)

    def bind_output(self, name, *memory):
        self.real.bind_output(name, *memory)
        self.outputs[name] = memory


def _with_given_integers(path, integers):
    model = onnx.load(path, load_external_data=False)
    for node in model.graph.node:
        node.input[:] = [_GIVEN + name if name in integers else name for name in node.input]
    for name, dtype in integers.items():
        model.graph.input.append(onnx.helper.make_tensor_value_info(_GIVEN + name, dtype, None))
    return model.SerializeToString()

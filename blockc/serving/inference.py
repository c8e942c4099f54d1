"""The Open Inference Protocol (v2) over HTTP, with its extension for binary tensors."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import to_json
from starlette.responses import Response

from blockc.backends.runner import Tensors
from blockc.bundle.signature import MEMORY, PAIR_MASK, SEQUENCE, TensorSpec
from blockc.errors import listing
from blockc.runtime.inputs import prepare_inputs, require_known
from blockc.serving.service import MAX_ROWS, Body, Call, Refusal, json_response, parsed, require_at_most
from blockc.version import __version__

_HEADER_LENGTH = "inference-header-content-length"
_DATATYPES = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}
_MAX_RESULT_BYTES = 2**28
# A number takes this many times more memory as JSON than as a float32.
_JSON_GROWTH = 16
# Triton's parameters that would change the answer, or where it is put.
_UNSUPPORTED = {
    *("classification", "sequence_id", "sequence_start", "sequence_end"),
    *("shared_memory_region", "shared_memory_byte_size", "shared_memory_offset"),
}
_OR_NULL = BeforeValidator(lambda given: {} if given is None else given)
_Size = Annotated[int, Field(ge=0, lt=2**31)]


class _Hints(Body, extra="allow"):
    """The protocol lets a client add any parameters. A server passes over those that it does not know."""

    @model_validator(mode="after")
    def _change_nothing(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value:
                raise ValueError(f"this server does not support `{name}`")
        return self


class _InputParameters(_Hints):
    binary_data_size: _Size | None = None


class _Input(Body):
    name: str
    shape: Annotated[list[_Size], Field(max_length=4, fail_fast=True)]
    datatype: str
    data: list[Any] | None = None
    parameters: Annotated[_InputParameters, _OR_NULL] = _InputParameters()


class _OutputParameters(_Hints):
    binary_data: bool | None = None


class _Output(Body):
    name: str
    parameters: Annotated[_OutputParameters, _OR_NULL] = _OutputParameters()


class _Parameters(_Hints):
    binary_data_output: bool = False
    adapter: str | None = None


class _Request(Body):
    id: str | None = None
    inputs: Annotated[list[_Input], Field(max_length=32, fail_fast=True)]
    outputs: Annotated[list[_Output], Field(max_length=32, fail_fast=True)] | None = None
    parameters: Annotated[_Parameters, _OR_NULL] = _Parameters()


async def server_metadata(call: Call) -> Response:
    return json_response({"name": "blockc", "version": __version__, "extensions": ["binary_tensor_data"]})


async def model_ready(call: Call) -> Response:
    _adapter(call)
    return json_response({"name": call.path["model"], "ready": True})


async def model_metadata(call: Call) -> Response:
    def described(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
        return [
            {"name": name, "datatype": "INT64" if spec.dtype == "int64" else "FP32", "shape": spec.dims}
            for name, spec in specs.items()
        ]

    _adapter(call)
    signature = call.service.signature
    tensors = {"inputs": described(signature.inputs), "outputs": described(signature.outputs)}
    return json_response({"name": call.path["model"], "versions": ["1"], "platform": "blockc", **tensors})


async def infer(call: Call) -> Response:
    request, inputs, is_binary = await call.offload(lambda: _read(call))
    outputs = await call.service.tensors.run(inputs, list(is_binary))
    # Copying bytes is about a hundred times as fast as writing digits.
    size = sum(x.nbytes // (100 if is_binary[name] else 1) for name, x in outputs.items())
    return await call.offload(lambda: _response(call.path["model"], request.id, outputs, is_binary), size)


def _adapter(call: Call) -> str | None:
    if call.path.get("version", "1") != "1":
        raise Refusal(404, f"there is no version `{call.path['version']}`; the only one is 1")
    return call.service.adapter_for(call.path["model"])


def _read(call: Call) -> tuple[_Request, Tensors, dict[str, bool]]:
    """The request, its checked inputs, and for each output whether the client wants binary data."""
    service = call.service
    adapter = _adapter(call)
    length = call.headers.get(_HEADER_LENGTH.encode(), b"%d" % len(call.body))
    if not (length.isdigit() and len(length) < 12 and int(length) <= len(call.body)):
        cause = f"Inference-Header-Content-Length must be a number up to the body's {len(call.body)} bytes"
        raise Refusal(400, cause)
    request = parsed(_Request, call.body[: int(length)])
    rest = memoryview(call.body)[int(length) :]
    arrays: dict[str, np.ndarray] = {}
    for each in request.inputs:
        if each.name in arrays:
            raise Refusal(400, f"the input `{each.name}` is given twice")
        size = each.parameters.binary_data_size or 0
        arrays[each.name] = _array(each, rest[:size])
        rest = rest[size:]
    if len(rest):
        raise Refusal(400, f"the body ends with {len(rest)} bytes that belong to no input")
    require_known(service.signature, arrays)
    if adapter and request.parameters.adapter not in (None, adapter):
        raise Refusal(400, f"the model is the adapter `{adapter}`, and `parameters.adapter` names another")
    asked = {each.name: each.parameters.binary_data for each in request.outputs or []}
    is_binary = {
        name: request.parameters.binary_data_output if asked.get(name) is None else bool(asked[name])
        for name in service.engine.output_names(list(asked) or None)
    }
    _require_small(call, arrays, is_binary)
    inputs = prepare_inputs(service.signature, arrays | {"adapter": request.parameters.adapter or adapter})
    return request, inputs, is_binary


def _require_small(call: Call, arrays: Tensors, is_binary: dict[str, bool]) -> None:
    """Refuse too large a request before its default inputs or its outputs are allocated."""
    signature = call.service.signature
    rows = max((len(x) for name, x in arrays.items() if x.ndim and name != PAIR_MASK), default=1)
    main = arrays.get(signature.mains.get(SEQUENCE, ""), arrays.get(signature.mains.get(MEMORY, "")))
    length = signature.max_sequence
    if main is not None and main.ndim > 1:
        length = min(length, main.shape[1])
    require_at_most(rows, MAX_ROWS, "rows")
    numbers = (rows * length**2 if PAIR_MASK in signature.inputs else 0) + sum(
        math.prod(signature.outputs[name].sized(rows, length)) * (1 if binary else _JSON_GROWTH)
        for name, binary in is_binary.items()
    )
    if 4 * numbers > _MAX_RESULT_BYTES:
        cause = f"the answer would take {4 * numbers >> 20:,} MiB, and the most is {_MAX_RESULT_BYTES >> 20}"
        raise Refusal(413, f"{cause}; send fewer rows, or ask for fewer outputs and for binary data")


def _array(given: _Input, content: memoryview) -> np.ndarray:
    name = given.name
    if (dtype := _DATATYPES.get(given.datatype)) is None:
        raise Refusal(400, f"`{name}` has the datatype `{given.datatype}`; use one of {listing(_DATATYPES)}")
    size = given.parameters.binary_data_size
    if (given.data is None) == (size is None):
        raise Refusal(400, f"`{name}` needs either `data` or `parameters.binary_data_size`")
    if not (count := math.prod(given.shape)):
        raise Refusal(400, f"`{name}` is empty: its shape is {given.shape}")
    if size is None:
        return _from_json(given, dtype)
    if not size == len(content) == count * dtype.itemsize:
        cause = f"`{name}` takes {count * dtype.itemsize} bytes and states {size}"
        raise Refusal(400, f"{cause}, of which the body holds {len(content)}")
    return np.frombuffer(content, dtype).reshape(given.shape).copy()


def _from_json(given: _Input, dtype: np.dtype[Any]) -> np.ndarray:
    """The data is flat or nested. Types are checked, since NumPy would take "3", true or 3.5 as an id."""
    items = np.array(given.data, object)
    if items.shape not in (tuple(given.shape), (math.prod(given.shape),)):
        cause = f"`{given.name}` has the shape {given.shape}, and its data has {list(items.shape)}"
        raise Refusal(400, cause)
    if not _JSON_TYPES[dtype.kind].issuperset(map(type, items.flat)):
        raise Refusal(400, f"the data of `{given.name}` holds something that is no {given.datatype}")
    try:
        with np.errstate(over="ignore"):
            return items.astype(dtype).reshape(given.shape)
    except OverflowError:
        raise Refusal(400, f"the data of `{given.name}` holds a number beyond {given.datatype}") from None


def _response(model: str, identifier: str | None, outputs: Tensors, is_binary: dict[str, bool]) -> Response:
    described = []
    for name, x in outputs.items():
        size = {"binary_data_size": x.nbytes}
        data = {"parameters": size} if is_binary[name] else {"data": x.ravel().tolist()}
        described.append({"name": name, "datatype": "FP32", "shape": x.shape, **data})
    content = {"model_name": model, "model_version": "1", "outputs": described}
    header = to_json(content | ({} if identifier is None else {"id": identifier}))
    if not any(is_binary.values()):
        return Response(header, media_type="application/json")
    body = b"".join([header, *(x.tobytes() for name, x in outputs.items() if is_binary[name])])
    return Response(body, headers={_HEADER_LENGTH: str(len(header))}, media_type="application/octet-stream")

"""Each quantised product by itself, for the check to hold to exact arithmetic."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from blockc.backends.base import QuantizedProduct
from blockc.backends.native import isa
from blockc.backends.native.codegen.language import F32
from blockc.backends.native.fusion import Axis, Fuser, stored
from blockc.backends.native.memory import address_of
from blockc.backends.native.operands import Operands, Precision
from blockc.backends.native.schedule import Schedule, ScheduleBuilder
from blockc.backends.native.weights import Stored, StoredByBlock, StoredByToken, WeightFile, matrices_of
from blockc.bundle.folder import WEIGHTS, Bundle
from blockc.ir import ops


def quantized_products(bundle: Bundle) -> Iterator[QuantizedProduct]:
    file = WeightFile(bundle.path / WEIGHTS)
    for weight in matrices_of(bundle):
        if isinstance(weight, StoredByBlock | StoredByToken):
            yield QuantizedProduct(weight.parameters, partial(multiply, file, weight))


def multiply(file: WeightFile, weight: Stored, x: np.ndarray) -> np.ndarray:
    """With the rounding, the packing and the tiles that an engine on this CPU uses."""
    builder = ScheduleBuilder(isa.this_cpu())
    fuser = Fuser(builder, Operands(builder, file, Precision(quantized_products=True)))
    rows = builder.size(len(x))
    given = stored(
        builder.constant(x.reshape(len(x), weight.shape[1]).astype(np.float32), F32), Axis(rows, rows)
    )
    result = np.empty((len(x), weight.shape[0]), np.float32)
    port = builder.external(F32, weight.shape[0])
    fuser.compute(fuser.linear(ops.Linear(weight, None), given), port)
    schedule = Schedule(builder, threads=1, spin=False)
    workspace = schedule.new_workspace()
    workspace.frame[port.slot] = address_of(result)
    workspace.make_room()
    schedule.run(workspace, 0, len(schedule.steps))
    return result

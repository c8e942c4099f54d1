"""What blockc asks of a backend.

A backend's class imports neither torch nor onnx. Its methods import what they need, so that a service
which only loads bundles never imports the compiler.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from blockc.backends.buckets import Buckets
from blockc.backends.plans import rebuild
from blockc.backends.runner import EntryRunner, NodeTime
from blockc.bundle.folder import ENTRY_GRAPHS, KERNELS, Bundle
from blockc.bundle.kernels import KernelList, read_kernels
from blockc.bundle.manifest import Fusion, Manifest, PlanInfo
from blockc.bundle.signature import Entry
from blockc.devices import CPU
from blockc.dtypes import DType
from blockc.errors import InputError
from blockc.progress import Progress
from blockc.quantization.formats import Format

if TYPE_CHECKING:
    from blockc.frontend.weights import Parameters
    from blockc.ir.entries import Program
    from blockc.onnx.config import LoweringConfig
    from blockc.onnx.lowering import Lowered
    from blockc.spec import Spec


class QuantizedProduct(NamedTuple):
    parameters: tuple[str, ...]
    """The matrices that it stacks."""
    multiply: Callable[[np.ndarray], np.ndarray]


class WorkingTypes(NamedTuple):
    """What a roofline must know of an engine on a CPU."""

    weights: DType = DType.FP32
    """As they lie in memory, unless they are quantised."""
    attention: DType = DType.FP32


class Backend(ABC):
    name: ClassVar[str]
    devices: ClassVar[tuple[str, ...]] = (CPU,)
    dtypes: ClassVar[tuple[DType, ...]] = (DType.FP32,)
    formats: ClassVar[Mapping[str, Format]] = {}
    """The format for each kind of quantisation. Products that no rule takes are dequantised."""
    decoding_formats: ClassVar[Mapping[str, Format]] = {}
    """Formats that a decoder takes instead: its steps are bound by memory and by the number of nodes."""
    builds_plans: ClassVar[bool] = False
    """Whether an entry must be built for one kind of machine before it runs. Implement `build`."""
    architectures: ClassVar[tuple[str, ...]] = ()
    """Those that a user may name for a plan. Without any, a plan is for the GPU that builds it."""
    can_trace: ClassVar[bool] = False
    """Whether the engine can show any inner value on any machine. Implement `trace` and `profile`.

    Otherwise the check runs the graphs on the interpreter first, and then the engine where it can run.
    """
    graphs_run_on: ClassVar[str | None] = None
    """If the engine runs the IR itself, the target that runs the graphs. Implement `write_entries`."""
    rounds_only_matrices: ClassVar[bool] = False
    """Whether tables, gains and biases stay in fp32 whatever the dtype."""
    pads_rows: ClassVar[bool] = True
    """Whether attention pays for the longest row in every row of a call."""

    @property
    def runs_the_ir(self) -> bool:
        return self.graphs_run_on is not None

    @abstractmethod
    def lowering(self, dtype: DType) -> "LoweringConfig": ...

    @abstractmethod
    def load(self, bundle: Bundle, entry: Entry, threads: int | None, spin: bool) -> EntryRunner:
        """Raises `MachineError` if the entry cannot run here. `threads` and `spin` are `blockc.load`'s."""

    def lacks(self, spec: "Spec") -> str | None:
        """The part of the model that the backend has no kernel for."""
        return None

    def write_entries(
        self, folder: Path, program: "Program", lowered: Mapping[str, "Lowered"], parameters: "Parameters"
    ) -> list[Fusion]:
        """Write what the engine runs beside the saved graphs, and return its fusions."""
        return [fusion for name in program.entries for fusion in lowered[ENTRY_GRAPHS[name]].fusions]

    def quantized_products(self, bundle: Bundle) -> Iterable[QuantizedProduct]:
        """Those that the engine computes with kernels of its own, rather than with the graphs' nodes."""
        return ()

    def build(self, bundle: Bundle, architecture: str | None, progress: Progress) -> PlanInfo:
        """Write each entry's plan into the bundle's folder, and their kernels with `write_kernels`."""
        raise NotImplementedError

    def kernels(self, bundle: Bundle) -> list[KernelList]:
        """What each entry launches."""
        if KERNELS not in bundle.manifest.files:
            raise InputError(f"{bundle.path} has no record of a plan's kernels", rebuild(bundle))
        return read_kernels(bundle)

    def working_types(self, bundle: Bundle) -> WorkingTypes:
        return WorkingTypes()

    def default_device(self, wants_gpu: bool) -> str:
        return self.devices[0]

    def require_device(self, device: str) -> str | None:
        """Raise `MachineError` with all that running an engine lacks here. Returns any GPU's architecture."""
        return None

    def require_builder(self, device: str) -> str | None:
        """Like `require_device`, for building an engine and then running it."""
        return self.require_device(device)

    def builds_without_device(self) -> bool:
        return False

    def require_dtype(self, dtype: DType, architecture: str | None) -> None:
        """Raise `MachineError` if this machine's GPU cannot compute in the dtype."""
        return

    def buckets(self, manifest: Manifest) -> Buckets | None:
        """The sizes that a packed batch is rounded up to, if the engine gains from shapes that recur."""
        return None

    def trace(self, bundle: Bundle, entry: Entry, values: Sequence[str], exact: bool) -> EntryRunner:
        """The entry with these inner values as further outputs. If `exact`, no product rounds its input."""
        raise NotImplementedError

    def profile(
        self, bundle: Bundle, entry: Entry, threads: int, scratch: Path
    ) -> tuple[EntryRunner, Callable[[], list[NodeTime]]]:
        """A runner that times every node, and a function that ends the timing and gives the times."""
        raise NotImplementedError

    def triton_config(self, manifest: Manifest) -> dict[str, Any]:
        """The fields of Triton's model configuration that make it run the export as it was checked."""
        raise no_triton_backend(f"`{self.name}`")


def no_triton_backend(what: str) -> InputError:
    return InputError(
        f"Triton has no backend for {what}", "use `blockc serve`, or compile with --target cuda"
    )

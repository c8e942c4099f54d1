"""AOTInductor packages, on CUDA or the CPU. The only part of a service that imports PyTorch."""

from blockc.errors import MachineError

try:
    import torch  # noqa: F401
except ImportError as error:
    raise MachineError(
        f"an `inductor` engine needs PyTorch, which does not import: {error}",
        "install the version that the bundle's manifest names in `plan.library`",
    ) from None

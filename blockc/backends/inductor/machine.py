"""What a package needs of the machine that builds it, and of the one that runs it."""

import os
import platform
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

from blockc.backends.plans import SYSTEM
from blockc.bundle.manifest import PlanInfo
from blockc.devices import CPU
from blockc.errors import MachineError, Problem

try:
    import torch
except ImportError as error:
    raise MachineError(
        f"an `inductor` engine needs PyTorch, which does not import: {error}",
        "install the version that the bundle's manifest names in `plan.library`",
    ) from None

LIBRARY = f"torch {torch.__version__}"
# Instructions that a compiler may use by itself, on x86-64 and on Arm.
_INSTRUCTIONS = re.compile(
    r"(avx|amx|s?sse|bmi|fma|f16c|gfni|vaes|vpclmul|movbe|abm|adx|apx|asimd|sve|bf16|i8mm|fphp|atomics|lrcpc)\w*"
)


def has_gpu() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()


def architecture(device: str) -> str:
    """Raises `MachineError` if PyTorch cannot use the device."""
    if platform.system() != "Linux":
        raise MachineError("the `inductor` target needs Linux", "choose another target")
    if device == CPU:
        return CPU
    if torch.version.cuda is None:
        raise MachineError(f"{LIBRARY} is not built for CUDA", "install PyTorch's CUDA build")
    if not has_gpu():
        raise MachineError(f"{LIBRARY} finds no NVIDIA GPU", "check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
    return "SM{}{}".format(*torch.cuda.get_device_capability(0))


def this_machine(device: str) -> PlanInfo:
    """A package for CUDA holds code for the host as well, which is compiled for its CPU."""
    architectures = (architecture(device),)
    flags = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    instructions = sorted(filter(_INSTRUCTIONS.fullmatch, flags[1].split() if flags else ()))
    return PlanInfo(LIBRARY, SYSTEM, architectures, tuple(instructions))


def require_tools(device: str) -> None:
    """The tools that building needs. Running needs none."""
    compiler = os.environ.get("CXX", "g++")
    problems = []
    if not shutil.which(compiler):
        cause = f"the `inductor` target needs a C++ compiler, and there is no `{compiler}`"
        problems.append(Problem(cause, "install g++, or name a compiler in the variable CXX"))
    if device != CPU:
        from torch.utils.cpp_extension import CUDA_HOME

        if not find_spec("triton"):
            problems.append(
                Problem("Triton is not installed", "reinstall PyTorch's CUDA build, which brings it")
            )
        if not (CUDA_HOME and Path(CUDA_HOME, "include", "cuda_runtime.h").exists()):
            cause = "AOTInductor needs the CUDA toolkit's headers, and finds none"
            problems.append(
                Problem(cause, "install the toolkit, or name its folder in the variable CUDA_HOME")
            )
    if problems:
        raise MachineError(problems)

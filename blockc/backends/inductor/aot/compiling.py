"""From an exported program to a package, or from the cache of those that were compiled before."""

import hashlib
import os
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import torch
from torch._inductor import aoti_compile_and_package, cpu_vec_isa
from torch._inductor.exc import CppCompileError, InvalidCxxCompiler
from torch.fx.experimental import _config as symbolic

from blockc.backends.plans import cache_folder
from blockc.bundle.manifest import PlanInfo
from blockc.devices import CPU
from blockc.errors import MachineError

_OPTIONS = {
    # The caller says how many threads there are.
    "cpp.dynamic_threads": True,
    # Padding copies a weight at every call, since weights are inputs.
    "shape_padding": False,
}
# Inductor stores a long expression before it sums it. In a step, that would be a copy of the cache.
_STEP_OPTIONS = _OPTIONS | {"realize_opcount_threshold": 200, "realize_acc_reads_threshold": 32}
_LAUNCH = re.compile(
    r"\bcall_(\w+)\(|\b(cpp_fused\w*|aoti_torch_(?:cpu|cuda)_\w+)\(|\b(aoti_torch_proxy_executor)"
)


@contextmanager
def for_all_sizes() -> Iterator[None]:
    """By default, PyTorch takes an axis that varies to be longer than 1."""
    with symbolic.patch(backed_size_oblivious=True), torch.no_grad(), warnings.catch_warnings():  # type: ignore[attr-defined]
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's notes to itself
        yield


def package(program: torch.export.ExportedProgram, machine: PlanInfo, folder: Path, is_step: bool) -> str:
    """Write it into the folder, under a name that follows from all that goes into it."""
    options = _STEP_OPTIONS if is_step else _OPTIONS
    name = f"kernels-{_digest(program, machine, options)}.pt2"
    path = folder / name
    cached = cache_folder() / "inductor" / name
    if not (path.exists() or _restored(cached, path)):
        with ExitStack() as stack:
            if machine.architectures != (CPU,):
                stack.enter_context(_linkable_driver())
                stack.enter_context(_without_cpu_vectors())
            _compile(program, path, options)
        with suppress(OSError):  # the cache only saves time
            cached.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cached.parent) as work:
                Path(shutil.copy(path, work)).replace(cached)
    return name


def launched_kernels(package: Path) -> list[str]:
    """In order, as the package's own source names them: Inductor's kernels, and PyTorch's that it calls."""
    with zipfile.ZipFile(package) as archive:
        source = archive.read(next(x for x in archive.namelist() if x.endswith("wrapper.cpp"))).decode()
    body = source.partition("::run_impl(")[2]
    return ["".join(groups) for groups in _LAUNCH.findall(body)]


def _digest(program: torch.export.ExportedProgram, machine: PlanInfo, options: Mapping[str, int]) -> str:
    inputs = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"]
    parts = (
        program.graph_module.code,
        [(x.dtype, x.shape, x.device) for x in inputs],
        [tuple(x.shape) for x in program.example_inputs[0]],
        Path(__file__).with_name("quantized_product.py").read_bytes(),  # the program names its kernel only
        sorted(map(str, program.range_constraints.items())),
        [x.tolist() for x in program.constants.values() if isinstance(x, torch.Tensor)],
        (machine.library, machine.system, machine.architectures, machine.instructions),
        (options, os.environ.get("CXX"), os.confstr("CS_GNU_LIBC_VERSION")),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _restored(cached: Path, path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(shutil.copyfile(cached, path)) as archive:
        return archive.testzip() is None
    return False


def _compile(program: torch.export.ExportedProgram, path: Path, options: Mapping[str, int]) -> None:
    try:
        aoti_compile_and_package(program, package_path=str(path), inductor_configs=dict(options))
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        if not isinstance(cause, CppCompileError | InvalidCxxCompiler):
            raise
        output = getattr(cause, "output", str(cause))
        if linker_line := re.search(r"^\S*\bld(\.\w+)?: (?!warning).*", output, re.MULTILINE):
            raise MachineError(
                f"the linker cannot build the engine: {linker_line[0]}",
                "if it lacks a library, name that library's folder in the variable LIBRARY_PATH",
            ) from error
        said = [line for line in output.splitlines() if line.strip()]
        first = next((line for line in said if "error" in line), said[-1] if said else "it gives no reason")
        raise MachineError(
            f"the C++ compiler cannot build the engine: {first}",
            "install g++ 11 or later and Python's headers, or name another compiler in the variable CXX",
        ) from error


@contextmanager
def _without_cpu_vectors() -> Iterator[None]:
    """Inductor tries out each of the CPU's vector extensions, which takes up to two minutes on a new machine.

    A package for CUDA uses none. The option `cpp.vec_isa_ok` would stick to later compiles for the CPU.
    """
    with mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", list):
        yield


@contextmanager
def _linkable_driver() -> Iterator[None]:
    """A package for CUDA is linked with `-lcuda`, but many machines have only `libcuda.so.1`."""
    loaded = (Path(each.path) for each in psutil.Process().memory_maps())
    drivers = [path for path in loaded if path.name.startswith("libcuda.so")]  # PyTorch has loaded it
    folders = os.environ.get("LIBRARY_PATH")
    with tempfile.TemporaryDirectory() as folder:
        if drivers:  # otherwise the linker looks by itself, and says so if it finds none
            Path(folder, "libcuda.so").symlink_to(drivers[0])
        os.environ["LIBRARY_PATH"] = f"{folders}:{folder}" if folders else folder
        try:
            yield
        finally:
            if folders is None:
                del os.environ["LIBRARY_PATH"]
            else:
                os.environ["LIBRARY_PATH"] = folders

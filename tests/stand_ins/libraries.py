"""Generates CUDA's shared libraries from the symbols that their users import, and loads them.

The loader takes a library that is loaded already over any file of that name. So these must be loaded
before PyTorch, whose CUDA build brings the real ones.
"""

import ctypes
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

CUDA, CUDART, CUDNN = "libcuda.so.1", "libcudart.so.13", "libcudnn.so.9"
NAMES = (CUDA, CUDART, "libcublas.so.13", "libcublasLt.so.13", "libcurand.so.10", CUDNN)
# The provider looks these up at run time, so its symbol table does not list them.
_CUDNN_FUNCTIONS = (
    *("cudnnDestroy", "cudnnSetStream", "cudnnReduceTensor"),
    *("cudnnSetTensorNdDescriptor", "cudnnDestroyTensorDescriptor"),
    *("cudnnSetReduceTensorDescriptor", "cudnnDestroyReduceTensorDescriptor"),
)
# An H100's limits: the field of cudaDeviceProp, the attribute that reports it, and the value.
LIMITS = (
    ("warpSize", "WarpSize", 32),
    ("maxThreadsPerBlock", "MaxThreadsPerBlock", 1024),
    ("maxThreadsPerMultiProcessor", "MaxThreadsPerMultiProcessor", 2048),
    ("maxBlocksPerMultiProcessor", "MaxBlocksPerMultiprocessor", 32),
    ("multiProcessorCount", "MultiProcessorCount", 132),
    ("regsPerBlock", "MaxRegistersPerBlock", 2**16),
    ("regsPerMultiprocessor", "MaxRegistersPerMultiprocessor", 2**16),
    ("sharedMemPerBlock", "MaxSharedMemoryPerBlock", 48 * 2**10),
    ("sharedMemPerBlockOptin", "MaxSharedMemoryPerBlockOptin", 227 * 2**10),
    ("sharedMemPerMultiprocessor", "MaxSharedMemoryPerMultiprocessor", 228 * 2**10),
    ("l2CacheSize", "L2CacheSize", 50 * 2**20),
)
TOTAL_MEMORY = 80 * 2**30
_PROPERTIES_BYTES = 1008  # of CUDA 13's cudaDeviceProp

loaded = {}


def _folders_of(package):
    spec = find_spec(package)
    return [Path(folder) for folder in spec.submodule_search_locations] if spec else []


def _provider():
    return _folders_of("onnxruntime")[0] / "capi" / "libonnxruntime_providers_cuda.so"


def why_unavailable():
    if not _provider().exists():
        return "this build of ONNX Runtime has no CUDA provider for Linux"
    return None if shutil.which("gcc") and shutil.which("nm") else "the stand-ins need gcc and nm"


def _imported_symbols():
    """By library. PyTorch's CUDA build must find its own too, or it would not import."""
    users = [_provider()]
    for folder in (*_folders_of("torch"), *_folders_of("nvidia")):
        users += folder.glob("**/lib/*.so*")
    table = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *users], text=True)
    symbols = {name: set() for name in NAMES}
    for symbol, version in re.findall(r" U (_*cu\w+)@?(\S*)", table):
        library = CUDA if re.match("cu[A-Z]", symbol) else version
        symbols.get(library, set()).add(symbol)
    symbols[CUDNN].update(_CUDNN_FUNCTIONS)
    return symbols


def generate(folder, names=NAMES):
    symbols = _imported_symbols()
    for name in names:
        source = folder / f"{name}.c"
        # Weak, so that a definition in libraries.c wins.
        source.write_text(
            "".join(f"__attribute__((weak)) int {x}(void) {{ return 0; }}\n" for x in symbols[name])
        )
        flags = ["-shared", "-fPIC", f"-D{name.partition('.')[0].upper()}", f"-Wl,-soname,{name}"]
        flags += [] if name == CUDA else ["-Wl,--default-symver"]
        subprocess.run(
            ["gcc", *flags, "-o", folder / name, source, Path(__file__).with_suffix(".c")], check=True
        )


def load(names=NAMES):
    assert "torch" not in sys.modules, "the stand-in libraries must be loaded before PyTorch"
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder), names)
        loaded.update((name, ctypes.CDLL(f"{folder}/{name}")) for name in names)


def _variable(kind, name):
    return kind.in_dll(loaded[CUDART], f"stand_in_{name}")


def describe_device(capability):
    """Tell the runtime library what to report. NVIDIA's bindings know the layout of its structure."""
    from cuda.bindings import runtime

    major, minor = capability
    properties, attributes = runtime.cudaDeviceProp(), _variable(ctypes.c_int * 256, "attributes")
    properties.totalGlobalMem = TOTAL_MEMORY
    properties.maxThreadsDim = [1024, 1024, 64]
    properties.maxGridSize = [2**31 - 1, 2**16 - 1, 2**16 - 1]
    for axis, size in zip("XYZ", properties.maxGridSize, strict=True):
        attributes[getattr(runtime.cudaDeviceAttr, f"cudaDevAttrMaxGridDim{axis}")] = size
    versions = ("major", "ComputeCapabilityMajor", major), ("minor", "ComputeCapabilityMinor", minor)
    for field, attribute, value in (*LIMITS, *versions):
        setattr(properties, field, value)
        attributes[getattr(runtime.cudaDeviceAttr, f"cudaDevAttr{attribute}")] = value
    stored = _variable(ctypes.c_char * _PROPERTIES_BYTES, "properties")
    ctypes.memmove(stored, properties.getPtr(), _PROPERTIES_BYTES)
    limit_allocations(TOTAL_MEMORY)


def limit_allocations(size):
    _variable(ctypes.c_size_t, "largest_allocation").value = size


@contextmanager
def watching_the_runtime(is_capturing):
    """Yields a counter, which afterwards holds what the runtime library was asked for meanwhile."""
    names = ("allocations", "waits", "uses_of_the_host")
    for name in names:
        _variable(ctypes.c_int, name).value = 0
    _variable(ctypes.c_int, "is_capturing").value = is_capturing
    counts = Counter()
    try:
        yield counts
    finally:
        _variable(ctypes.c_int, "is_capturing").value = False
        counts.update({name: _variable(ctypes.c_int, name).value for name in names})


def launched_kernels():
    """The mangled names of those that were launched since the last call."""
    count = _variable(ctypes.c_int, "kernel_count").value
    names = _variable(ctypes.c_char_p * count, "kernel_names")
    flags = _variable(ctypes.c_bool * count, "was_launched")
    launched = {names[index].decode() for index in range(count) if flags[index]}
    ctypes.memset(flags, 0, count)
    return launched

"""An H100, as far as compiling for one goes: `torch.export`, Inductor, Triton, ptxas, g++ and the linker.

It needs PyTorch's CUDA build, and reaches into its internals, which is why the Makefile pins that version.
Every kernel is compiled in its first configuration, and none is run or tuned.
"""

import ctypes
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import fake_tensor
from triton.backends.compiler import GPUTarget

from blockc.backends.inductor.aot import exporting
from tests.stand_ins import libraries
from tests.stand_ins.proxy import Proxy

_LIMITS = {field: value for field, _, value in libraries.LIMITS}
_PROPERTIES = SimpleNamespace(
    name="a stand-in for an H100",
    major=9,
    minor=0,
    gcnArchName="",
    total_memory=libraries.TOTAL_MEMORY,
    warp_size=_LIMITS["warpSize"],
    multi_processor_count=_LIMITS["multiProcessorCount"],
    max_threads_per_block=_LIMITS["maxThreadsPerBlock"],
    max_threads_per_multi_processor=_LIMITS["maxThreadsPerMultiProcessor"],
    regs_per_multiprocessor=_LIMITS["regsPerMultiprocessor"],
    shared_memory_per_block=_LIMITS["sharedMemPerBlock"],
    shared_memory_per_block_optin=_LIMITS["sharedMemPerBlockOptin"],
    shared_memory_per_multiprocessor=_LIMITS["sharedMemPerMultiprocessor"],
    L2_cache_size=_LIMITS["l2CacheSize"],
)
_ANSWERS = {
    "is_available": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "current_device": 0,
    "_exchange_device": 0,
    "_maybe_exchange_device": 0,
    "_get_device_properties": _PROPERTIES,
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    **dict.fromkeys(["init", "_lazy_init", "set_device", "set_rng_state", "synchronize"]),
}
_INDUCTOR_SETTINGS = {
    "compile_threads": 1,  # another process would lack the patches
    "joint_graph_constant_folding": False,  # it computes on the device
    "use_static_cuda_launcher": False,
    "use_static_triton_launcher": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",  # only to save time
}


@contextmanager
def pretend_h100(folder):
    """As on most machines that serve, the driver is there as `libcuda.so.1` alone."""
    if not (folder / libraries.CUDA).exists():
        libraries.generate(folder, [libraries.CUDA])
    ctypes.CDLL(folder / libraries.CUDA)
    with pytest.MonkeyPatch.context() as patch, config.patch(_INDUCTOR_SETTINGS):
        for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"):
            patch.setenv(name, str(folder / name))
        _answer_for_the_device(patch)
        _allocate_nothing(patch)
        _compile_without_running(patch)
        yield


def _answer_for_the_device(patch):
    for name, answer in _ANSWERS.items():
        patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer, raising=False)
    for name in ("current_device", "device_count", "set_device", "synchronize"):
        patch.setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    for name in ("exchange_device", "maybe_exchange_device"):
        patch.setattr(CudaInterface, name, staticmethod(lambda device: 0))
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, _PROPERTIES.warp_size),
        get_current_device=lambda: 0,
        get_active_torch_device=lambda: torch.device("cuda", 0),
    )
    triton.runtime.driver.set_active(driver)
    patch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)


def _allocate_nothing(patch):
    torch._C._ensureCUDADeviceGuardSet()
    patch.setattr(fake_tensor.FakeTensorMode, "avoid_device_init", True)
    patch.setattr(fake_tensor, "init_gpu_context", lambda device: None)
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)

    def example(*arguments, **options):
        with mode:
            return torch.empty(*arguments, **options)

    patch.setattr(exporting, "torch", Proxy(torch, empty=example))


def _compile_without_running(patch):
    def compile_the_first_configuration(tuner, *_, **__):
        tuner.configs = tuner.configs and tuner.configs[:1]
        tuner._precompile_worker()
        tuner.save_gpu_kernel(0, tuner.compile_results[0].make_launcher())

    def define_the_kernels(wrapper):
        exec(f"{wrapper.kernel_autotune_defs.getvalue()}\nasync_compile.wait(globals())", {})

    patch.setattr(CachingAutotuner, "precompile", compile_the_first_configuration)
    patch.setattr(PythonWrapperCodegen, "generate_and_run_autotune_block", define_the_kernels)
    patch.setattr(triton.compiler.CompiledKernel, "_init_handles", lambda kernel: None)

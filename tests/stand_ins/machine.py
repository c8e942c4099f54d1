"""All the stand-ins together, as one machine with a GPU. `libraries.load` must have run first."""

import gc
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import onnxruntime
import pytest

from blockc.backends.cuda import driver
from blockc.backends.onnxruntime import cuda_runner
from blockc.bundle.manifest import CheckResult
from tests.stand_ins import cuda_provider, libraries
from tests.stand_ins.attention import cuda_operators
from tests.stand_ins.driver import DRIVER, NAME
from tests.stand_ins.torch_cuda import TorchCuda

_confirmed_on = CheckResult.confirmed_on


def _never_confirmed_on_a_stand_in(check, device, outputs):
    confirmed = _confirmed_on(check, device, outputs)
    if NAME not in device:
        return confirmed
    return confirmed.model_copy(update={"engine_has_run": False, "why_not_run": "only a stand-in has run it"})


def use_gpu(capability):
    DRIVER.capability = capability
    libraries.describe_device(capability)
    driver.find_gpu.cache_clear()


@contextmanager
def stand_in_machine():
    """Yields its `torch.cuda`."""
    DRIVER.reset()
    use_gpu(DRIVER.capability)
    cuda_runner.require_provider.cache_clear()
    with pytest.MonkeyPatch.context() as patch, cuda_operators():
        patch.setattr(CheckResult, "confirmed_on", _never_confirmed_on_a_stand_in)
        patch.setattr(onnxruntime, "InferenceSession", cuda_provider.inference_session)
        patch.setattr(onnxruntime, "preload_dlls", lambda: None)  # it would load any real ones by their paths
        torch_cuda = TorchCuda()
        torch_cuda.install(patch)
        yield torch_cuda


def install():
    """Once for a process."""
    DRIVER.install()
    if find_spec("tensorrt_rtx"):
        from tests.stand_ins import tensorrt

        sys.modules.update({name: tensorrt.package(name) for name in ("tensorrt", "tensorrt_rtx")})
    else:
        sys.modules["tensorrt"] = None  # a real one must not meet the stand-in driver
    gc.freeze()  # the search for leaks collects garbage, and need not walk through the libraries each time

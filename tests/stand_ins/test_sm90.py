"""Compiles and links the `inductor` target's CUDA path for sm_90. No kernel runs."""

import struct
import zipfile
from contextlib import nullcontext

import pytest
import torch

import blockc
from blockc import MachineError
from blockc.backends.inductor.aot import compiling
from blockc.backends.inductor.aot.plan import build_plans
from blockc.progress import silent
from tests.support import DECODER, TOKENS, merged

pytestmark = [
    pytest.mark.sm90,
    pytest.mark.skipif(not torch.version.cuda, reason="PyTorch is not built for CUDA"),
]

FLASH, EFFICIENT = "_flash_attention_forward", "_scaled_dot_product_efficient_attention"
EXPERTS = {"block": {"ffn": {"experts": {"count": 4, "top_k": 2}}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("h100")


@pytest.fixture
def build_for_sm90(write_spec, folder):
    def build(dtype, spec):
        from tests.stand_ins.h100 import pretend_h100

        bundle = blockc.compile(write_spec(**spec), target="inductor", dtype=dtype, graph_only=True)
        with pretend_h100(folder):
            return bundle, build_plans(bundle, silent)

    return build


def architecture_of(cubin):
    """From the flags in its ELF header, whose layout changed with version 8 of NVIDIA's ABI."""
    (flags,) = struct.unpack_from("<I", cubin, 48)
    return (flags >> 8 if cubin[8] >= 8 else flags) & 0xFF


@pytest.mark.parametrize(
    ("dtype", "spec", "attention"),
    [
        ("fp16", TOKENS, FLASH),
        ("bf16", DECODER, FLASH),
        ("fp32", merged(DECODER, {"layers": 1}), EFFICIENT),
        ("bf16", merged(DECODER, EXPERTS | {"layers": 1}), FLASH),
        ("fp16", {"layers": 1, "positions": {"kind": "alibi"}}, EFFICIENT),
    ],
    ids=["encoder", "decoder", "decoder in fp32", "experts", "alibi"],
)
def test_every_package_compiles_and_links(build_for_sm90, dtype, spec, attention):
    bundle, plan = build_for_sm90(dtype, spec)
    assert plan.architectures == ("SM90",)
    sources = ""
    for path in bundle.path.glob("*.pt2"):
        with zipfile.ZipFile(path) as package:
            files = {name: package.read(name) for name in package.namelist()}
        assert {architecture_of(x) for name, x in files.items() if name.endswith(".cubin")} == {90}
        (library,) = (x for name, x in files.items() if name.endswith(".so"))
        assert b"libcuda.so.1" in library
        sources += "".join(x.decode() for name, x in files.items() if name.endswith(".cpp"))
    assert f"aoti_torch_cuda_{attention}" in sources  # through the C shim, with no Python


def test_a_library_that_the_linker_lacks_is_named(build_for_sm90, monkeypatch):
    monkeypatch.setattr(compiling, "_linkable_driver", nullcontext)
    with pytest.raises(MachineError, match=r"the linker cannot build the engine: .*cannot find -lcuda"):
        build_for_sm90("fp16", {"layers": 1})

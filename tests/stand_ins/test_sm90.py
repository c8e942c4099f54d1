"""Compiles and links the `inductor` target's CUDA path for sm_90. No kernel runs."""

import re
import struct
import zipfile
from contextlib import nullcontext

import pytest
import torch

import blockc
from blockc import MachineError
from blockc.backends.inductor.aot import compiling
from blockc.backends.inductor.aot.plan import build_plans
from blockc.backends.inductor.plan_format import Plan
from blockc.bundle.kernels import read_kernels
from blockc.progress import silent
from tests.support import DECODER, TOKENS, merged

pytestmark = [
    pytest.mark.sm90,
    pytest.mark.skipif(not torch.version.cuda, reason="PyTorch is not built for CUDA"),
]

FLASH, EFFICIENT = "_flash_attention_forward_v2", "_scaled_dot_product_efficient_attention"
EXPERTS = {"block": {"ffn": {"experts": {"count": 4, "top_k": 2}}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("h100")


@pytest.fixture
def build_for_sm90(write_spec, folder):
    def build(dtype, spec, **options):
        from tests.stand_ins.h100 import pretend_h100

        bundle = blockc.compile(
            write_spec(**spec), target="inductor", dtype=dtype, graph_only=True, **options
        )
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
    for path in bundle.path.glob("*.pt2"):
        with zipfile.ZipFile(path) as package:
            files = {name: package.read(name) for name in package.namelist()}
        assert {architecture_of(x) for name, x in files.items() if name.endswith(".cubin")} == {90}
        (library,) = (x for name, x in files.items() if name.endswith(".so"))
        assert b"libcuda.so.1" in library
    launched = {kernel.name for kernel in read_kernels(bundle)[0].kernels}
    assert f"aoti_torch_cuda_{attention}" in launched  # through the C shim, with no Python
    assert any(name.startswith("triton_") for name in launched)


@pytest.mark.parametrize(("dtype", "kind"), [("bf16", "int4"), ("fp16", "int8")])
def test_a_step_reads_quantised_weights_where_they_lie(build_for_sm90, dtype, kind):
    bundle, _ = build_for_sm90(dtype, merged(DECODER, {"layers": 1, "width": 128}), quantize=kind)
    step = [kernel.name for kernel in read_kernels(bundle)[1].kernels]
    assert sum("dequantizing_product" in name for name in step) == 5
    assert not [name for name in step if name.endswith("mm_out")]


@pytest.mark.parametrize(
    ("dtype", "attention"),
    [
        ("fp16", {"kv_heads": 4, "window": 5}),
        ("fp32", {}),
        ("fp32", {"window": 5}),
        ("fp32", {"window": 300}),
        ("bf16", {"softcap": 20}),
    ],
    ids=str,
)
def test_a_step_allocates_nothing_of_a_caches_size(build_for_sm90, dtype, attention):
    """Heads are 40 wide here, which no other axis is."""
    changes = {
        "layers": 1,
        "limits": {"sequence": 999},
        "block": {"attention": attention | {"head_size": 40}},
    }
    bundle, _ = build_for_sm90(dtype, merged(DECODER, changes))
    (call,) = Plan.model_validate_json((bundle.path / "model.plan").read_bytes()).calls
    with zipfile.ZipFile(bundle.path / call.step_package) as package:
        (source,) = (package.read(x).decode() for x in package.namelist() if x.endswith("wrapper.cpp"))
    capacity = re.search(r"int64_t (s\d+) = \w+_size\[2\]", source)[1]
    sizes = dict(re.findall(r"int64_t (int_array_\d+)\[\] = {(.*)};", source))
    allocated = [
        sizes[name] for name in re.findall(r"aoti_torch_empty_strided\(\d+, (int_array_\d+)", source)
    ]
    assert allocated
    assert not [x for x in allocated if re.search(rf"\b{capacity}\b", x) and re.search(r"\b40L", x)]


def test_a_library_that_the_linker_lacks_is_named(build_for_sm90, monkeypatch):
    monkeypatch.setattr(compiling, "_linkable_driver", nullcontext)
    with pytest.raises(MachineError, match=r"the linker cannot build the engine: .*cannot find -lcuda"):
        build_for_sm90("fp16", {"layers": 1})

"""What TensorRT-RTX's real builder makes of a graph, by its own log. It needs no GPU, and runs nothing."""

from pathlib import Path

import numpy as np
import onnx_ir
import onnxruntime
import pytest

import blockc
from benchmarks.gpu.contenders import load_peer
from benchmarks.gpu.exported import build_exported
from benchmarks.gpu.workloads import save_model, workloads
from blockc import InputError
from blockc.backends import BACKENDS
from blockc.backends.tensorrt import support
from blockc.backends.tensorrt.build_log import read_log
from blockc.backends.tensorrt.library import library
from blockc.backends.tensorrt.profiles import profiles_for
from blockc.bundle.kernels import read_kernels
from blockc.errors import MachineError
from blockc.onnx.interpreter.table import Unmodelled
from blockc.progress import silent
from blockc.verify.executor import Executor
from tests.support import DECODER, TOKENS, cli, merged, needs_rtx, on_this_cpu

RTX = {"target": "tensorrt-rtx", "arch": 89}
GRAPH_ONLY = {"target": "tensorrt", "graph_only": True}
CAPACITY = 200
LONG_DECODER = merged(DECODER, {"layers": 1, "limits": {"sequence": CAPACITY}})


def step_kernels(bundle):
    (step,) = (each for each in read_kernels(bundle) if each.phase == "step")
    return step.kernels


@needs_rtx
@pytest.mark.parametrize(
    ("dtype", "changes", "reads_lengths"),
    [
        ("fp16", {"kv_heads": 4, "head_size": 64}, True),
        ("bf16", {"kv_heads": 2, "head_size": 128}, True),
        ("fp16", {"kv_heads": 1, "head_size": 24}, True),
        ("bf16", {"kv_heads": 2, "window": 4096}, True),
        ("fp16", {"kv_heads": 2, "window": 100}, False),
    ],
    ids=["a key for each head", "grouped", "one key head", "a window past the limit", "a wide window"],
)
def test_a_step_reads_its_cache_in_place(write_spec, dtype, changes, reads_lengths):
    attention = LONG_DECODER["block"]["attention"] | changes
    bundle = blockc.compile(
        write_spec(**LONG_DECODER | {"block": {"attention": attention}}), dtype=dtype, **RTX
    )
    cache = f"[-1,{attention['kv_heads']},{CAPACITY},{attention['head_size']}]"
    kernels = step_kernels(bundle)
    (reader,) = (x for x in kernels if "mha" in x.name)
    assert reader.name.startswith("_gemv_mha")
    assert sum(x.endswith(cache) for x in reader.inputs) == 2
    assert ("Int32[-1]" in reader.inputs) == reads_lengths
    # Only the update of the cache, which is in place, gives a tensor of keys.
    given = [
        x for kernel in kernels for x in kernel.outputs if str(CAPACITY) in x and not x.startswith("Bool")
    ]
    assert [x[x.index("[") :] for x in given] == [cache] * 2


@needs_rtx
@pytest.mark.parametrize(
    ("spec", "kind", "dtype", "operand", "products"),
    [
        (TOKENS, "int8", "fp16", "Int8", 4),
        (TOKENS, "fp8", "bf16", "FP8", 4),
        (merged(DECODER, {"head": {"tied": True}}), "fp8", "fp16", "FP8", 5),
        (merged(DECODER, {"block": {"attention": {"kv_heads": 4}}}), "fp8", "fp32", "FP8", 5),
    ],
    ids=["int8 encoder", "fp8 encoder", "fp8 decoder", "fp8 in fp32"],
)
def test_both_operands_of_each_product_are_narrow(write_spec, spec, kind, dtype, operand, products):
    bundle = blockc.compile(write_spec(**spec, layers=1, width=64), quantize=kind, dtype=dtype, **RTX)
    check = bundle.manifest.check
    assert check.kernels == products
    assert check.losses
    assert all(measure.overall.budget < 1e-4 for measure in check.structure.values())
    for each in read_kernels(bundle):
        narrow = [x for x in each.kernels if x.kind == "gemm" and all(operand in y for y in x.inputs[:2])]
        assert len(narrow) == products
    assert blockc.validate(bundle, dtype=kind).passed


@needs_rtx
def test_a_library_without_key_lengths_gets_a_mask_on_the_cache_in_place(write_spec, monkeypatch):
    newer = blockc.compile(write_spec(**LONG_DECODER), "newer", graph_only=True, **RTX)
    monkeypatch.setattr(library("tensorrt-rtx"), "has_key_lengths", False)
    older = blockc.compile(write_spec(**LONG_DECODER), **RTX)
    assert any(x.name.startswith("_gemv_mha") for x in step_kernels(older))
    assert "TRT_Attention: needs TensorRT 11" in blockc.inspect(older).summary()
    with pytest.raises(MachineError, match="needs TensorRT 11"):
        BACKENDS["tensorrt-rtx"].build(newer, None, silent)


def test_the_functions_body_computes_what_the_interpreter_takes_tensorrt_to(write_spec):
    bundle = blockc.compile(write_spec(**DECODER, layers=1), **GRAPH_ONLY)
    cache = on_this_cpu(bundle).new_cache(1)
    session = onnxruntime.InferenceSession(bundle.path / "step.onnx", providers=["CPUExecutionProvider"])
    held = {x.past: np.zeros((1, *x.shape[1:]), np.float16) for x in bundle.manifest.decoding.caches}
    for past, ids in ((0, [3, 1, 4]), (3, [1, 5]), (5, [9])):
        inputs = {"token_ids": [ids], "past_lengths": [past], "read_tokens": [len(ids) - 1]}
        wanted = ["logits", *(x.present for x in bundle.manifest.decoding.caches)]
        found, *presents = session.run(wanted, {name: np.array(x) for name, x in inputs.items()} | held)
        held = dict(zip(held, presents, strict=True))
        expected = cache.extend([ids])
        assert np.linalg.norm(found - expected) < 3e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda node: node.attributes.add(onnx_ir.AttrFloat32("scale", 0.25)), "its `scale`"),
        (lambda node: node.replace_input_with(3, node.inputs[0]), "if it has a mask"),
        (lambda node: node.replace_input_with(4, node.inputs[5]), "padded queries"),
    ],
)
def test_what_tensorrts_attention_ignores_is_refused(write_spec, edit, reason):
    model = onnx_ir.load(blockc.compile(write_spec(**DECODER, layers=1), **GRAPH_ONLY).path / "step.onnx")
    (node,) = (x for x in model.graph if x.op_type == "TRT_Attention")
    assert not support.ignored(node)
    edit(node)
    assert reason in support.ignored(node).reason
    with pytest.raises(Unmodelled, match="TRT_Attention"):
        Executor(model)


@pytest.mark.parametrize(("shape", "rows", "length"), [(None, 8, 128), ("2x40", 2, 40), ((3, 9), 3, 9)])
def test_each_profile_is_tuned_for_its_own_work(write_spec, shape, rows, length):
    def tuned(spec, entry):
        spec = merged(spec, {"layers": 1, "limits": {"sequence": CAPACITY}, "positions": {"kind": "rotary"}})
        manifest = blockc.compile(write_spec(**spec), optimize_for=shape, **GRAPH_ONLY).manifest
        return [
            (x["batch"].tuned, x["sequence"].tuned)
            for x in profiles_for(manifest, manifest.entries[entry]).values()
        ]

    assert tuned({}, "forward") == [(rows, length)]
    assert tuned(DECODER, "decode") == [(1, length), (rows, 1)]


@needs_rtx
def test_the_commands_take_the_options_and_list_the_kernels(write_spec):
    options = "--target", "tensorrt-rtx", "--arch", "120", "--arch", "sm_8.9", "--optimize-for", "2x16"
    compiled = cli("compile", write_spec(**DECODER, layers=1), "-o", "bundle", *options)
    assert "for SM89, SM120, tuned for 2x16" in compiled.stdout, compiled.stderr
    listed = cli("inspect", "bundle", "--kernels").stdout
    for each in read_kernels(blockc.Bundle(Path("bundle"), None)):
        assert (
            f"decode, {each.phase}: {len(each.kernels)} kernels; scratch memory: {each.scratch_bytes:,}"
            in listed
        )
    assert "_gemv_mha" in listed.partition("decode, step")[2]


def test_kernels_of_other_subjects(write_spec):
    spec = write_spec(layers=1)
    assert "Gemm (layers.0.attention.qkv)" in blockc.inspect(blockc.compile(spec, target="cpu")).kernels()
    with pytest.raises(InputError, match="only a built engine has kernels"):
        blockc.inspect(spec).kernels()
    with pytest.raises(InputError, match="blockc build"):
        blockc.inspect(blockc.compile(spec, **GRAPH_ONLY)).kernels()


def test_a_log_in_the_short_form_is_read_too():
    log = "Layer(Myelin): {A}, Tactic: 0x0, x -> y\nLayer(Myelin): {A} [profile 1], Tactic: 0x0, x -> y"
    assert [list(map(str, x.kernels)) for x in read_log(log, "decode", ["a", "b"])] == [["{A} (Myelin)"]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"target": "tensorrt-rtx", "quantize": "fp8", "arch": [89, 86]},
            "from SM89 on, and --arch names SM86",
        ),
        ({"target": "tensorrt-rtx", "arch": 90}, "no architecture `90`"),
        ({"target": "tensorrt-rtx", "arch": "89,120"}, "repeat --arch"),
        ({"target": "tensorrt", "arch": 89}, "use --target tensorrt-rtx"),
        ({"target": "cuda", "optimize_for": "1x8"}, "no plan for --optimize-for"),
        ({"target": "tensorrt", "optimize_for": "128"}, "such as 8x128"),
        ({"target": "tensorrt", "optimize_for": "0x8"}, "such as 8x128"),
        ({"target": "tensorrt", "optimize_for": "9x8"}, "raise `limits.batch`"),
        ({"target": "inductor", "optimize_for": "1x49"}, "raise `limits.sequence`"),
        ({"target": "tensorrt-rtx", "arch": 75, "dtype": "bf16"}, "from SM80 on, and --arch names SM75"),
        ({"target": "tensorrt", "dtype": "fp8"}, "use --quantize fp8"),
        ({"target": "cuda", "quantize": "fp8"}, "tensorrt"),
        ({"device": "cpu", "quantize": "fp8"}, "`cpu` has no kernels"),
    ],
)
def test_options_that_cannot_work_are_refused(write_spec, options, message):
    with pytest.raises(InputError, match=message):
        blockc.compile(write_spec(), **options)


def test_fp8_without_a_gpu_names_its_targets(write_spec):
    refused = cli("compile", write_spec(), "--quantize", "fp8")
    assert refused.returncode == 3
    assert "give --target" in refused.stderr


@needs_rtx
@pytest.mark.slow
@pytest.mark.parametrize("workload", [workloads(small=True)[at] for at in (2, 4)], ids=lambda x: x.name)
def test_the_benchmarks_exported_peer_builds(workload):
    save_model(workload.model, True, "cpu", Path("model"))
    module = load_peer("export+tensorrt-rtx", workload.model, Path("model"), "cpu")
    entry = build_exported("tensorrt-rtx", module, workload, Path(), "SM89")
    assert Path(entry.plan).stat().st_size
    assert sum(node.op_type == "Attention" for node in onnx_ir.load(entry.graph).graph) == 2


@needs_rtx
@pytest.mark.slow
@pytest.mark.parametrize("positions", ["rotary", "alibi"])
def test_a_very_long_cache_builds(write_spec, positions):
    changes = {"limits": {"sequence": 32768, "batch": 2}, "positions": {"kind": positions}}
    bundle = blockc.compile(write_spec(**merged(LONG_DECODER, changes)), **RTX)
    assert any(x.name.startswith("_gemv_mha") for x in step_kernels(bundle))


@needs_rtx
@pytest.mark.parametrize(("heads", "phases"), [(2, 1), (3, 1), (5, 2)])
def test_few_heads_build(write_spec, heads, phases):
    spec = merged(LONG_DECODER, {"block": {"attention": {"heads": heads, "kv_heads": heads}}})
    assert len(read_kernels(blockc.compile(write_spec(**spec), **RTX))) == phases

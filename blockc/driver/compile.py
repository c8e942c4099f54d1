"""From a spec file to a checked bundle."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from blockc.backends.availability import device_for, require_dtype
from blockc.backends.runner import GPU_TARGETS
from blockc.bundle.folder import (
    ENCODER_GRAPH,
    GRAPH,
    PACKED_GRAPH,
    PROBES,
    READING_GRAPH,
    SPEC,
    STEP_GRAPH,
    WEIGHTS,
    Bundle,
    open_bundle,
    sha256,
    write_manifest,
)
from blockc.bundle.manifest import Fusion, Manifest
from blockc.bundle.publish import staged
from blockc.devices import CPU, CUDA
from blockc.driver.build import add_plan
from blockc.driver.capacity import require_capacity
from blockc.driver.describe import Choices, draft_manifest, signature_for, signature_of
from blockc.driver.machine import default_target, survey
from blockc.driver.text import save_text
from blockc.dtypes import DType
from blockc.errors import InputError, Problem, listing, reporting_lack_of_memory
from blockc.frontend.weights import load_weights
from blockc.ir import Graph, build_graph, encoder_graph, packed_graph, reading_graph, run_passes, step_graph
from blockc.onnx.lowering import Lowered, lower, save
from blockc.onnx.targets import Target, default_dtype, require_supported
from blockc.progress import Progress, silent
from blockc.quantization.stage import check_quantization, options_for, run_quantizer
from blockc.runtime.replay import save_probes
from blockc.runtime.text import Tokenizer
from blockc.spec import Settings, Spec, SpecFile, read_spec
from blockc.verify import Reference, Subject, check_engine, check_graph, compare, expect, make_probes
from blockc.verify.expectation import Expectation


@reporting_lack_of_memory
def compile(
    spec: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    weights: str | os.PathLike[str] | None = None,
    target: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    calibration: str | os.PathLike[str] | None = None,
    keep_wide: Iterable[str] = (),
    max_loss: float | None = None,
    set: Settings = (),
    against: Subject | None = None,
    fuse: bool = True,
    require_fused: bool = False,
    tf32: bool = False,
    graph_only: bool = False,
    require_device: bool = False,
    progress: Progress = silent,
) -> Bundle:
    """Build an engine from a spec, check it against the PyTorch reference, and write it as a bundle.

    Args:
        spec: The YAML file.
        output: The bundle's folder. Default: `build/NAME`. It changes only if the check passes.
        weights: A checkpoint file, folder or Hugging Face id, in place of `weights.source`.
        target: `cpu`, `onnx`, `cuda`, `tensorrt`, `tensorrt-rtx` or `inductor`. Default: the best here.
        device: `cpu` or `cuda`. Default: the target's; for `inductor`, a GPU if there is one.
        dtype: `fp32`, `fp16` or `bf16`. Default: fp32 on a CPU; else bf16 for a bf16 checkpoint, or fp16.
        quantize: `int8` or `int4`, for the large matrices.
        calibration: Inputs like those that the quantised engine will get: text, `.npz` or `.safetensors`.
        keep_wide: Projections or stages not to quantise, such as `layers.0.ffn` or `*.down`.
        max_loss: The bound on the quantisation's loss, in place of the default.
        set: Overrides of spec keys, such as `{"block.attention.heads": 4}`.
        against: Your own module or function, or an `.npz` file of its inputs and outputs.
        fuse: If False, emit only plain operators that older runtimes load.
        require_fused: Make any unfused attention an error.
        tf32: Let an fp32 engine on a GPU use TF32 products, which are faster and coarser.
        graph_only: Leave the target's plan for `build` to make on the serving machine.
        require_device: Fail if a GPU engine cannot be run here, rather than check its graph on the CPU.
        progress: Called with the stage's name, the steps done and the steps in all.

    Raises:
        InputError: The spec, checkpoint or an option is wrong.
        CheckError: The engine differs from the reference, or the reference from `against`.
        MachineError: This machine lacks something that the build needs.
    """
    file = read_spec(spec, set, weights)
    target = default_target(device, require_device, quantize is not None) if target is None else target
    require_supported(target, dtype, quantize)
    if require_device and device == CPU:
        raise InputError("--require-device asks for a GPU, and --device for the CPU", "remove one of the two")
    device = device_for(target, device, is_for_a_gpu=require_device or graph_only)
    destination = Path("build", file.spec.name) if output is None else Path(output)
    if tf32 and (dtype != "fp32" or device != CUDA):
        raise InputError(
            "TF32 applies only to fp32 on a GPU", "give a GPU target and --dtype fp32, or remove --tf32"
        )
    if against is not None and file.written.weights.source is None:
        remedy = "save your model's state dict, and give it as `weights.source` or `--weights`"
        raise InputError("the spec has random weights, so it cannot match your model", remedy)
    wanted = options_for(quantize, calibration, keep_wide, max_loss, fuse)
    require_capacity(file, destination)
    machine = survey(target, device, graph_only, require_device)

    with staged(destination) as folder:
        progress("Reading the weights", 0, 1)
        loaded = load_weights(file)
        (folder / SPEC).write_bytes(file.content)
        text = save_text(folder, file, loaded)
        dtype = DType(dtype or default_dtype(device, loaded.is_bf16))
        require_dtype(target, machine.architecture, dtype)
        choices = Choices(target, device, dtype, tf32, fuse)
        backend = choices.backend
        parameters, quantized = loaded.rounded(dtype), None
        if wanted:
            signature = signature_for(file.spec, parameters)
            tokenizer = Tokenizer(folder, text, signature) if text else None
            quantized = run_quantizer(
                wanted, Reference(file.spec, parameters), signature, tokenizer, backend, dtype, progress
            )
            parameters = quantized.parameters
        graph = run_passes(build_graph(file.spec, parameters), backend.passes)
        signature = signature_of(file.spec, graph)
        lowered = lower_graphs(file.spec, graph, backend, dtype)
        if require_fused:
            _require_fused(lowered[GRAPH].fusions, file)
        comparison = (
            None if against is None else compare(file, loaded.parameters, signature, against, progress)
        )

        save(lowered, folder, WEIGHTS, progress)
        quantization = quantized.record(file, lowered[GRAPH]) if quantized else None
        progress("Hashing the files", 0, 1)
        manifest = draft_manifest(
            folder, file, loaded, graph, lowered, choices, text, comparison, quantization
        )
        probes = make_probes(file.spec, signature)
        expected = expect(file, Reference(file.spec, parameters), probes, [manifest.precision], progress)
        manifest = _with_probes(folder, manifest, expected)
        write_manifest(folder, manifest)

        twins = {} if dtype == "fp32" else lower_graphs(file.spec, graph, backend, "fp32")
        check, expected = check_graph(
            open_bundle(folder), {name: twin.model for name, twin in twins.items()}, expected, progress
        )
        check = check.model_copy(update={"why_not_run": machine.why_not_run})
        if quantized:
            kernels, losses = check_quantization(
                Bundle(folder, manifest),
                file,
                loaded.parameters,
                expected.reference,
                probes,
                quantized.calibration.held_out,
                progress,
            )
            check = check.model_copy(update={"kernels": kernels, "losses": losses})
        manifest = manifest.model_copy(update={"check": check})
        if machine.builds_plan:
            manifest = add_plan(folder, manifest, machine.architecture, progress)
        if target in GPU_TARGETS and not machine.why_not_run:
            manifest = manifest.model_copy(
                update={"check": check_engine(Bundle(folder, manifest), expected, progress)}
            )
        # The checks may have followed the engine at a near-tie.
        manifest = _with_probes(folder, manifest, expected)
        write_manifest(folder, manifest)
        for source in filter(None, (loaded.source, *loaded.adapters.values())):
            source.require_unchanged()
    return Bundle(destination, manifest)


def lower_graphs(spec: Spec, graph: Graph, backend: Target, dtype: str) -> dict[str, Lowered]:
    """The bundle's graphs, by their file names."""
    lowered = {GRAPH: lower(graph, backend, dtype)}
    if spec.generates and spec.encoder:
        encoder = encoder_graph(graph)
        lowered[ENCODER_GRAPH] = lower(
            packed_graph(encoder) if backend.compiles_kernels else encoder, backend, dtype
        )
    if spec.generates:
        step = step_graph(graph, spec.limits.sequence if backend.static_cache else None)
        lowered[STEP_GRAPH] = lower(step, backend.stepping(), dtype)
    elif backend.compiles_kernels:
        lowered[PACKED_GRAPH] = lower(packed_graph(graph), backend, dtype)
    if backend.narrows_the_last_layer and (reading := reading_graph(graph)):
        lowered[READING_GRAPH] = lower(reading, backend, dtype)
    return lowered


def _with_probes(folder: Path, manifest: Manifest, expected: Expectation) -> Manifest:
    save_probes(folder / PROBES, expected.stored(manifest.signature, manifest.precision))
    return manifest.model_copy(update={"files": manifest.files | {PROBES: sha256(folder / PROBES)}})


def _require_fused(fusions: Sequence[Fusion], file: SpecFile) -> None:
    remedy, place = (
        "change the heads, --dtype or --no-fuse, as the reason says; or remove --require-fused",
        file.place("block.attention"),
    )
    unfused: dict[str, list[str]] = {}
    for site in fusions:
        if site.pattern == "attention" and not site.kernel:
            unfused.setdefault("; ".join(site.reasons), []).append(f"`{site.scope}`")
    if unfused:
        raise InputError(
            [
                Problem(f"not fused: {listing(scopes)}. {why}", remedy, place)
                for why, scopes in unfused.items()
            ]
        )

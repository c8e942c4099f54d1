"""From a spec file to a checked bundle."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from blockc.backends import best_backend, get_backend, require_support
from blockc.bundle.folder import (
    ENTRY_GRAPHS,
    EXPORT_GRAPHS,
    GRAPH,
    PROGRAM,
    SPEC,
    WEIGHTS,
    Bundle,
    write_manifest,
)
from blockc.bundle.manifest import Fusion
from blockc.bundle.publish import staged
from blockc.devices import CPU, CUDA
from blockc.driver.built_files import add_sampler
from blockc.driver.capacity import require_capacity
from blockc.driver.checking import Evidence, build_and_check
from blockc.driver.describe import Choices, draft_manifest, signature_for
from blockc.driver.machine import default_dtype, device_for, survey
from blockc.driver.plan_options import Architectures, Shape, read_plan_options, require_dtype, require_format
from blockc.driver.text import save_text
from blockc.dtypes import DType
from blockc.errors import InputError, Problem, listing, reporting_lack_of_memory
from blockc.frontend.weights import Parameters, load_weights
from blockc.ir.builder import build_graph
from blockc.ir.entries import Program, make_program
from blockc.ir.passes import run_passes
from blockc.ir.storage import write_program
from blockc.onnx.config import LoweringConfig
from blockc.onnx.lowering import Lowered, lower, save
from blockc.progress import Progress, silent
from blockc.quantization.stage import options_for, run_quantizer
from blockc.runtime.text import Tokenizer
from blockc.spec import Settings, Spec, SpecFile, read_spec
from blockc.verify import Reference, Subject, compare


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
    arch: Architectures = (),
    optimize_for: Shape = None,
    graph_only: bool = False,
    require_device: bool = False,
    progress: Progress = silent,
) -> Bundle:
    """Build an engine from a spec, check it against the PyTorch reference, and write it as a bundle.

    Args:
        spec: The YAML file.
        output: The bundle's folder. Default: `build/NAME`. It changes only if the check passes.
        weights: A checkpoint file, folder or Hugging Face id, in place of `weights.source`.
        target: `native`, `cpu`, `onnx`, `cuda`, `tensorrt`, `tensorrt-rtx` or `inductor`.
            Default: the best here.
        device: `cpu` or `cuda`. Default: the target's; for `inductor`, a GPU if there is one.
        dtype: `fp32`, `fp16` or `bf16`. Default: fp32 on a CPU; else bf16 for a bf16 checkpoint, or fp16.
        quantize: `int8`, `int4` or `fp8`, for the large matrices.
        calibration: Inputs like those that the quantised engine will get: text, `.npz` or `.safetensors`.
        keep_wide: Projections or stages not to quantise, such as `layers.0.ffn` or `*.down`.
        max_loss: The bound on the quantisation's loss, in place of the default.
        set: Overrides of spec keys, such as `{"block.attention.heads": 4}`.
        against: Your own module or function, or an `.npz` file of its inputs and outputs.
        fuse: If False, emit only plain operators that older runtimes load.
        require_fused: Make any unfused attention an error.
        tf32: Let an fp32 engine on a GPU use TF32 products, which are faster and coarser.
        arch: For `tensorrt-rtx`, the GPU architectures of the plan, such as `[89, 120]`.
        optimize_for: The rows and the tokens in each that a plan is tuned for, such as `"8x128"`.
        graph_only: Leave the target's plan for `build` to make on the serving machine.
        require_device: Fail if a GPU engine cannot be run here, rather than check its graph on the CPU.
        progress: Called with the stage's name, the steps done and the steps in all.

    Raises:
        InputError: The spec, checkpoint or an option is wrong.
        CheckError: The engine differs from the reference, or the reference from `against`.
        MachineError: This machine lacks something that the build needs.
    """
    file = read_spec(spec, set, weights)
    if require_device and device == CPU:
        raise InputError("--require-device asks for a GPU, and --device for the CPU", "remove one of the two")
    default = None
    if target is None:
        default = best_backend(file.spec, CUDA if require_device else device, quantize, fuse)
        target = default.backend.name
        if default.passed_over and dtype == DType.BF16:
            cause = f"the default target `{target}` cannot compute in `bf16`, and {default.passed_over}"
            raise InputError(cause, "remove --dtype, or use --target inductor")
    backend = get_backend(target, dtype, quantize)
    require_support(backend, file.spec)
    device = device_for(backend, device, wants_gpu=require_device or graph_only)
    destination = Path("build", file.spec.name) if output is None else Path(output)
    if tf32 and (dtype != DType.FP32 or device != CUDA):
        remedy = "give a GPU target and --dtype fp32, or remove --tf32"
        raise InputError("TF32 applies only to fp32 on a GPU", remedy)
    if against is not None and file.written.weights.source is None:
        remedy = "save your model's state dict, and give it as `weights.source` or `--weights`"
        raise InputError("the spec has random weights, so it cannot match your model", remedy)
    options = options_for(quantize, calibration, keep_wide, max_loss, fuse)
    require_capacity(file, destination)
    limits = file.spec.limits
    plan_options = read_plan_options(backend, arch, optimize_for, (limits.batch, limits.sequence))
    require_format(quantize, plan_options, None)
    machine = survey(backend, device, graph_only, require_device, plan_options)
    require_format(quantize, plan_options, machine.architecture)

    with staged(destination) as folder:
        progress("Reading the weights", 0, 1)
        loaded = load_weights(file)
        (folder / SPEC).write_bytes(file.content)
        text = save_text(folder, file, loaded)
        dtype = DType(dtype or default_dtype(backend, device, loaded.is_bf16))
        backend.require_dtype(dtype, machine.architecture)
        require_dtype(dtype, plan_options)
        choices = Choices(backend, device, dtype, tf32, fuse, plan_options, default)
        signature = signature_for(file.spec, loaded.parameters)
        reference = Reference(file.spec, loaded.rounded(dtype, backend.rounds_only_matrices))
        quantized = None
        if options:
            tokenizer = Tokenizer(folder, text, signature) if text else None
            quantized = run_quantizer(options, reference, signature, tokenizer, backend, dtype, progress)
            reference = Reference(file.spec, quantized.parameters)

        program = optimized_program(file.spec, reference.parameters, choices.config)
        lowered = lower_program(program, choices.config)
        if require_fused and not (backend.runs_the_ir and fuse):
            _require_fused(lowered[GRAPH].fusions, file)
        comparison = (
            None if against is None else compare(file, loaded.parameters, signature, against, progress)
        )
        save(lowered, folder, WEIGHTS, progress)
        quantization = quantized.record(file, lowered[GRAPH]) if quantized else None
        write_program(folder / PROGRAM, program, reference.parameters)
        fusions = backend.write_entries(folder, program, lowered, reference.parameters)
        progress("Hashing the files", 0, 1)
        manifest = draft_manifest(
            folder, file, loaded, program, lowered, choices, fusions, text, comparison, quantization
        )
        manifest = add_sampler(Bundle(folder, manifest))
        in_fp32 = replace(choices.config, dtype=DType.FP32)
        twins = {} if choices.config.dtype is DType.FP32 else lower_program(program, in_fp32)
        evidence = Evidence(
            file,
            loaded.parameters,
            reference.parameters,
            {name: x.model for name, x in twins.items()},
            quantized.calibration if quantized else None,
        )
        manifest = build_and_check(Bundle(folder, manifest), evidence, machine, progress)
        write_manifest(folder, manifest)
        for source in filter(None, (loaded.source, *loaded.adapters.values())):
            source.require_unchanged()
    return Bundle(destination, manifest)


def optimized_program(spec: Spec, parameters: Parameters, config: LoweringConfig) -> Program:
    graph = run_passes(build_graph(spec, parameters), config.passes)
    return make_program(spec, graph, config.static_cache, config.max_step_keys)


def lower_program(program: Program, config: LoweringConfig) -> dict[str, Lowered]:
    """The bundle's graphs, by their file names."""
    exports = {EXPORT_GRAPHS[name]: lower(graph, config) for name, graph in program.exports.items()}
    return exports | {ENTRY_GRAPHS[name]: lower(graph, config) for name, graph in program.entries.items()}


def _require_fused(fusions: Sequence[Fusion], file: SpecFile) -> None:
    unfused: dict[str, list[str]] = {}
    for site in fusions:
        if site.pattern == "attention" and not site.kernel:
            unfused.setdefault("; ".join(site.reasons), []).append(f"`{site.scope}`")
    if unfused:
        remedy = "change the heads, --dtype or --no-fuse, as the reason says; or remove --require-fused"
        causes = (f"not fused: {listing(scopes)}. {why}" for why, scopes in unfused.items())
        raise InputError([Problem(cause, remedy, file.place("block.attention")) for cause in causes])

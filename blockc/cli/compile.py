"""`blockc compile`."""

from pathlib import Path
from typing import Annotated

import blockc
from blockc.backends import BACKENDS
from blockc.cli.display import showing_progress
from blockc.cli.options import (
    Against,
    Arch,
    Dtype,
    OptimizeFor,
    RequireDevice,
    Settings,
    Weights,
    argument,
    flag,
    option,
)
from blockc.spec import read_spec

_TARGETS = ", ".join(BACKENDS)


def command(
    spec: Annotated[Path, argument("SPEC", "The YAML file.")],
    output: Annotated[
        Path | None, option("DIR", "The bundle's folder. Default: build/NAME.", "--output", "-o")
    ] = None,
    weights: Weights = None,
    target: Annotated[
        str | None,
        option("T", f"{_TARGETS}. Default: the best here."),
    ] = None,
    device: Annotated[
        str | None, option("DEVICE", "cpu or cuda. For inductor the default is a GPU, if any.")
    ] = None,
    dtype: Dtype = None,
    quantize: Annotated[str | None, option("Q", "int8, int4 or fp8.")] = None,
    calibration: Annotated[
        Path | None, option("FILE", "Text or tensors like the quantised engine's inputs.")
    ] = None,
    keep_wide: Annotated[list[str] | None, option("NAME", "What not to quantise. May be repeated.")] = None,
    max_loss: Annotated[float | None, option("X", "The bound on the quantisation's loss.")] = None,
    settings: Settings = None,
    against: Against = None,
    no_fuse: Annotated[
        bool, flag("--no-fuse", "Emit only plain operators, which older runtimes load.")
    ] = False,
    require_fused: Annotated[bool, flag("--require-fused", "Make any unfused attention an error.")] = False,
    tf32: Annotated[bool, flag("--tf32", "Let an fp32 engine on a GPU use TF32 products.")] = False,
    arch: Arch = None,
    optimize_for: OptimizeFor = None,
    graph_only: Annotated[bool, flag("--graph-only", "Leave the target's plan to `blockc build`.")] = False,
    require_device: RequireDevice = False,
) -> None:
    """Build an engine, check it against PyTorch, and write it as a bundle."""
    read_spec(spec, settings or (), weights)  # a mistake shows at once, not after torch has been imported
    with showing_progress() as progress:
        progress("Loading the compiler", 0, 1)
        bundle = blockc.compile(
            spec,
            output,
            weights=weights,
            target=target,
            device=device,
            dtype=dtype,
            quantize=quantize,
            calibration=calibration,
            keep_wide=keep_wide or (),
            max_loss=max_loss,
            set=settings or (),
            against=against,
            fuse=not no_fuse,
            require_fused=require_fused,
            tf32=tf32,
            arch=arch or (),
            optimize_for=optimize_for,
            graph_only=graph_only,
            require_device=require_device,
            progress=progress,
        )
    print(bundle.summary())

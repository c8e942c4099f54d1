"""The commands and their options."""

import json
from pathlib import Path
from typing import Annotated

import typer

import blockc
from blockc.cli.display import showing_progress
from blockc.spec import json_schema, read_spec

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"blockc {blockc.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile a YAML description of a Transformer into a checked inference engine.

    Exit status: 0 success, 1 a numerical check failed, 2 bad input, 3 the machine lacks something.
    """


@app.command("compile")
def compile_spec(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="The YAML file.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="The bundle's folder. Default: build/NAME."),
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="SRC", help="A checkpoint file, folder or Hugging Face id.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="T", help="cpu, onnx, cuda, tensorrt or tensorrt-rtx. Default: the best here."),
    ] = None,
    dtype: Annotated[str | None, typer.Option(metavar="D", help="fp32; on a GPU also fp16 or bf16.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a spec key. May be repeated."),
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="GOLDEN.npz", help="Inputs and outputs recorded from your own model."),
    ] = None,
    no_fuse: Annotated[
        bool, typer.Option("--no-fuse", help="Emit only plain operators, which older runtimes load.")
    ] = False,
    require_fused: Annotated[
        bool, typer.Option("--require-fused", help="Make any unfused attention an error.")
    ] = False,
    tf32: Annotated[
        bool, typer.Option("--tf32", help="Let an fp32 engine on a GPU use TF32 products.")
    ] = False,
    graph_only: Annotated[
        bool, typer.Option("--graph-only", help="Leave the TensorRT plan to `blockc build`.")
    ] = False,
    require_device: Annotated[
        bool, typer.Option("--require-device", help="Exit 3 if a GPU engine cannot be run here.")
    ] = False,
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
            dtype=dtype,
            set=settings or (),
            against=against,
            fuse=not no_fuse,
            require_fused=require_fused,
            tf32=tf32,
            graph_only=graph_only,
            require_device=require_device,
            progress=progress,
        )
    print(bundle.summary())


@app.command()
def build(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The bundle's folder.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Write here. Default: replace BUNDLE."),
    ] = None,
) -> None:
    """On the serving GPU: build the bundle's plan, and run all its probes."""
    with showing_progress() as progress:
        finished = blockc.build(bundle, output, progress=progress)
    print(finished.summary())


@app.command()
def schema() -> None:
    """Print the JSON Schema of specs, for an editor's completion."""
    print(json.dumps(json_schema(), indent=2))

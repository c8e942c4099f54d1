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
        typer.Option(metavar="T", help="cpu or onnx. Default: the best that runs on this machine."),
    ] = None,
    dtype: Annotated[str | None, typer.Option(metavar="D", help="The precision to compute in: fp32.")] = None,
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
            progress=progress,
        )
    print(bundle.summary())


@app.command()
def schema() -> None:
    """Print the JSON Schema of specs, for an editor's completion."""
    print(json.dumps(json_schema(), indent=2))

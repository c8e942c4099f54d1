"""The typer application. Each command has a module of its name, except the three short ones here."""

import atexit
import gc
import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

import blockc
from blockc.cli import bench, compile, import_, inspect, run, serve, validate
from blockc.cli.display import showing_progress
from blockc.cli.options import Arch, BundlePath, Name, OptimizeFor, option
from blockc.errors import printable
from blockc.spec import json_schema

_FULL_COLLECTION_THRESHOLD = 1000

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"blockc {blockc.__version__}")
        raise typer.Exit


@app.callback()
def options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile a YAML description of a Transformer into a checked inference engine.

    Exit status: 0 success, 1 a numerical check failed, 2 bad input, 3 the machine lacks something.
    """
    # A full garbage collection scans every object of PyTorch and transformers, which slows a short command.
    # A server runs for long, so it keeps the default.
    if context.invoked_subcommand != "serve":
        young, middle, _ = gc.get_threshold()
        gc.set_threshold(young, middle, _FULL_COLLECTION_THRESHOLD)
        atexit.register(gc.freeze)


def triton(
    bundle: BundlePath,
    output: Annotated[Path, option("REPO", "The model repository.", "--output", "-o")],
    name: Name = None,
) -> None:
    """Add a bundle to a model repository of Triton Inference Server."""
    folder = blockc.export_triton(bundle, output, name=name)
    command = f"tritonserver --model-repository {shlex.quote(str(output.absolute()))}"
    print(printable(f"Wrote {folder}. Next, run: {command}"))


def build(
    bundle: BundlePath,
    output: Annotated[
        Path | None, option("DIR", "Write here. Default: replace BUNDLE.", "--output", "-o")
    ] = None,
    arch: Arch = None,
    optimize_for: OptimizeFor = None,
) -> None:
    """On the serving machine: build the bundle's plan, and run all its probes."""
    with showing_progress() as progress:
        finished = blockc.build(bundle, output, arch=arch or (), optimize_for=optimize_for, progress=progress)
    print(finished.summary())


def schema() -> None:
    """Print the JSON Schema of specs, for an editor's completion."""
    print(json.dumps(json_schema(), indent=2))


# In the order of `--help`.
app.command("compile")(compile.command)
app.command("import")(import_.command)
app.command("validate")(validate.command)
app.command("inspect")(inspect.command)
app.command("bench")(bench.command)
app.command("serve")(serve.command)
app.command("triton")(triton)
app.command("run")(run.command)
app.command("build")(build)
app.command("schema")(schema)

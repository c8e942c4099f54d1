"""The commands and their options."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

import blockc
from blockc.cli import deploying, examining
from blockc.cli.display import showing_progress
from blockc.cli.options import Against, BundlePath, Dtype, RequireDevice, Settings, Weights
from blockc.cli.trying import try_engine
from blockc.errors import printable
from blockc.spec import json_schema, read_spec
from blockc.spec.document import BLANK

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
    weights: Weights = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="T", help="cpu, onnx, cuda, tensorrt, tensorrt-rtx or inductor. Default: the best here."
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="DEVICE", help="cpu or cuda. For inductor the default is a GPU, if any."),
    ] = None,
    dtype: Dtype = None,
    quantize: Annotated[str | None, typer.Option(metavar="Q", help="int8 or int4.")] = None,
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text or tensors like the quantised engine's inputs.")
    ] = None,
    keep_wide: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="What not to quantise. May be repeated.")
    ] = None,
    max_loss: Annotated[
        float | None, typer.Option(metavar="X", help="The bound on the quantisation's loss.")
    ] = None,
    settings: Settings = None,
    against: Against = None,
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
        bool, typer.Option("--graph-only", help="Leave the target's plan to `blockc build`.")
    ] = False,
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
            graph_only=graph_only,
            require_device=require_device,
            progress=progress,
        )
    print(bundle.summary())


@app.command("import")
def import_model(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A Hugging Face id, a folder or a checkpoint.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="SPEC", help="The spec to write. Default: NAME.yaml."),
    ] = None,
    revision: Annotated[
        str | None, typer.Option(metavar="REV", help="A branch, tag or commit on the hub.")
    ] = None,
    family: Annotated[Path | None, typer.Option(metavar="FILE", help="A family file of your own.")] = None,
    head: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="`none` or a kind of head, in place of the checkpoint's."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="SETTING", help="A setting in config.json that has no effect. May be repeated."),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", help="The state dict to take from a training checkpoint."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace SPEC if it exists.")] = False,
) -> None:
    """Write a spec for a Hugging Face model, or draft one for a bare checkpoint."""
    path = blockc.import_model(
        source, output, revision=revision, family=family, head=head, ignore=ignore or (), key=key, force=force
    )
    text = path.read_text(encoding="utf-8")
    advice = f"Fill in each {BLANK}, then run" if f": {BLANK}" in text else "Next, run"
    print(printable(f"{text}\nWrote {path}. {advice}: blockc compile {shlex.quote(str(path))}"))


app.command()(examining.validate)
app.command()(examining.inspect)
app.command()(examining.bench)
app.command()(deploying.serve)
app.command()(deploying.triton)


@app.command()
def run(
    bundle: BundlePath,
    texts: Annotated[list[str], typer.Argument(metavar="TEXT...", help="One text or more.")],
    max_new_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="The most tokens to generate. Default: up to 256.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(metavar="T", help="Sample. Default: greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Among the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(metavar="P", help="Among those that reach P.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    adapter: Annotated[str | None, typer.Option(metavar="NAME", help="A switchable LoRA adapter.")] = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut long texts. Without it, they are refused.")
    ] = False,
) -> None:
    """Try an engine on text: generate, embed, rerank or label, as its head allows.

    A reranker takes a query, and then the texts to score against it.
    """
    given = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
    }
    try_engine(
        blockc.load(bundle),
        texts,
        raw,
        adapter,
        truncate,
        {name: x for name, x in given.items() if x is not None},
    )


@app.command()
def build(
    bundle: BundlePath,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Write here. Default: replace BUNDLE."),
    ] = None,
) -> None:
    """On the serving machine: build the bundle's plan, and run all its probes."""
    with showing_progress() as progress:
        finished = blockc.build(bundle, output, progress=progress)
    print(finished.summary())


@app.command()
def schema() -> None:
    """Print the JSON Schema of specs, for an editor's completion."""
    print(json.dumps(json_schema(), indent=2))

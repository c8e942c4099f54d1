"""`blockc validate`, `blockc inspect` and `blockc bench`."""

from pathlib import Path
from typing import Annotated

import typer

import blockc
from blockc.cli.display import showing_progress
from blockc.cli.files import require_writable, write
from blockc.cli.options import Against, BundlePath, Dtype, RequireDevice, Settings, Weights

Inputs = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Your own inputs: .npz, .safetensors or text. May be repeated."),
]


def validate(
    subject: Annotated[
        Path, typer.Argument(metavar="BUNDLE|GRAPH.onnx", help="A bundle's folder, or a graph.")
    ],
    spec: Annotated[
        Path | None, typer.Option("--spec", metavar="SPEC", help="What the graph should compute.")
    ] = None,
    weights: Weights = None,
    settings: Settings = None,
    names: Annotated[
        list[str] | None,
        typer.Option("--map", metavar="NAME=ROLE", help="What an input or output is. May be repeated."),
    ] = None,
    inputs: Inputs = None,
    against: Against = None,
    dtype: Annotated[str | None, typer.Option(metavar="D", help="The precision that it must have.")] = None,
    target: Annotated[str | None, typer.Option(metavar="T", help="The target that findings go by.")] = None,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(metavar="KINDS", help="Findings that fail, such as unfused-attention, or all."),
    ] = None,
    sensitivity: Annotated[
        bool, typer.Option("--sensitivity", help="Plant faults, and say which this check would catch.")
    ] = False,
    require_device: RequireDevice = False,
    failures: Annotated[
        Path, typer.Option(metavar="DIR", help="Where an input that reproduces a failure goes.")
    ] = Path("build/failures"),
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report as JSON.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it as JUnit XML.")] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it as Markdown.")] = None,
) -> None:
    """Check a bundle, or anyone's ONNX graph, against the PyTorch reference."""
    reports = {
        kind: path for kind, path in {"json": json, "junit": junit, "markdown": markdown}.items() if path
    }
    require_writable(reports.values(), [subject, spec, weights, against, *(inputs or ())])
    with showing_progress() as progress:
        progress("Loading the checker", 0, 1)
        from blockc.verify.reports.formats import FORMATS, Result

        def publish(result: Result) -> None:
            for kind, path in reports.items():
                write(path, FORMATS[kind](result))

        try:
            report = blockc.validate(
                subject,
                spec,
                weights=weights,
                set=settings or (),
                map=names or (),
                inputs=inputs or (),
                against=against,
                dtype=dtype,
                target=target,
                fail_on=fail_on or (),
                sensitivity=sensitivity,
                require_device=require_device,
                failures=failures,
                progress=progress,
            )
        except BaseException as error:
            publish(error)
            raise
    print(report.summary())
    publish(report)
    if not report.passed:
        raise typer.Exit(blockc.CheckError.exit_status)


def inspect(
    subject: Annotated[
        Path, typer.Argument(metavar="SPEC|BUNDLE|GRAPH.onnx", help="A spec, a bundle or a graph.")
    ],
    weights: Weights = None,
    settings: Settings = None,
    target: Annotated[
        str | None, typer.Option(metavar="T", help="For a spec. Default: the best here.")
    ] = None,
    dtype: Dtype = None,
    length: Annotated[
        int | None, typer.Option(metavar="N", help="The tokens in a row, for FLOPs. Default: the limit.")
    ] = None,
    layer: Annotated[int, typer.Option(metavar="N", help="The layer to draw.")] = 0,
    ir: Annotated[bool, typer.Option("--ir", help="Also print the IR.")] = False,
    inputs: Inputs = None,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Run the model, and write a page with its errors and ranges."),
    ] = None,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a diagram of one layer.")] = None,
) -> None:
    """Show a model's costs, and what each sublayer becomes on the target."""
    require_writable(filter(None, (html, svg)), [subject, weights, *(inputs or ())])
    if inputs and not html:
        raise blockc.InputError("only --html runs the model, so --inputs has no effect", "add --html FILE")
    with showing_progress() as progress:
        progress("Loading the compiler", 0, 1)
        found = blockc.inspect(
            subject, weights=weights, set=settings or (), target=target, dtype=dtype, length=length
        )
        text = found.summary() + (f"\n\n{found.ir()}" if ir else "")
        if svg:
            write(svg, found.svg(layer))
        if html:
            write(html, found.html(layer, inputs=inputs or (), progress=progress))
    print(text)


def bench(
    bundle: BundlePath,
    batch: Annotated[int, typer.Option(metavar="N", help="The rows in a call.")] = 1,
    length: Annotated[
        int | None, typer.Option(metavar="N", help="The tokens in a row. Default: 128.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="Default: one for each physical core.")
    ] = None,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to time each workload.")] = 3.0,
    profile: Annotated[bool, typer.Option("--profile", help="Also give the time of each sublayer.")] = False,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the results as JSON.")] = None,
) -> None:
    """Time a bundle, beside the PyTorch reference and this machine's limits."""
    require_writable([json] if json else [], [bundle])
    # No progress bar: its thread would take time from the engine's.
    timing = blockc.bench(
        bundle, batch=batch, length=length, threads=threads, seconds=seconds, profile=profile
    )
    print(timing.summary())
    if json:
        write(json, timing.model_dump_json(indent=1) + "\n")

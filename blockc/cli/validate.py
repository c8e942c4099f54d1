"""`blockc validate`."""

from pathlib import Path
from typing import Annotated

import typer

import blockc
from blockc.cli.display import showing_progress
from blockc.cli.files import require_writable, write
from blockc.cli.options import (
    Against,
    Inputs,
    Names,
    RequireDevice,
    Settings,
    Spec,
    Weights,
    argument,
    flag,
    option,
)

_FAILURES = Path("build/failures")


def command(
    subject: Annotated[Path, argument("BUNDLE|GRAPH.onnx", "A bundle's folder, or a graph.")],
    spec: Spec = None,
    weights: Weights = None,
    settings: Settings = None,
    names: Names = None,
    inputs: Inputs = None,
    against: Against = None,
    dtype: Annotated[str | None, option("D", "The precision that it must have.")] = None,
    target: Annotated[str | None, option("T", "The target that findings go by.")] = None,
    fail_on: Annotated[
        list[str] | None, option("KINDS", "Findings that fail, such as unfused-attention, or all.")
    ] = None,
    sensitivity: Annotated[
        bool, flag("--sensitivity", "Plant faults, and say which this check would catch.")
    ] = False,
    require_device: RequireDevice = False,
    failures: Annotated[Path, option("DIR", "Where an input that reproduces a failure goes.")] = _FAILURES,
    json: Annotated[Path | None, option("FILE", "Write the report as JSON.")] = None,
    junit: Annotated[Path | None, option("FILE", "Write it as JUnit XML.")] = None,
    markdown: Annotated[Path | None, option("FILE", "Write it as Markdown.")] = None,
) -> None:
    """Check a bundle, or anyone's ONNX graph, against the PyTorch reference."""
    paths = {"json": json, "junit": junit, "markdown": markdown}
    reports = {kind: path for kind, path in paths.items() if path}
    require_writable(reports.values(), [subject, spec, weights, against, *(inputs or ())])
    with showing_progress() as progress:
        progress("Loading the checker", 0, 1)
        from blockc.verify.reports.formats import FORMATS, Result

        def write_reports(result: Result) -> None:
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
            write_reports(error)
            raise
    print(report.summary())
    write_reports(report)
    if not report.passed:
        raise typer.Exit(blockc.CheckError.exit_status)

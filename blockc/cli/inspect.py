"""`blockc inspect`."""

from pathlib import Path
from typing import Annotated

import blockc
from blockc.cli.display import showing_progress
from blockc.cli.files import require_writable, write
from blockc.cli.options import Dtype, Inputs, Names, Settings, Spec, Weights, argument, flag, option


def command(
    subject: Annotated[Path, argument("SPEC|BUNDLE|GRAPH.onnx", "A spec, a bundle or a graph.")],
    spec: Spec = None,
    weights: Weights = None,
    settings: Settings = None,
    names: Names = None,
    target: Annotated[
        str | None, option("T", "For a spec (default: the best here), or a graph's findings.")
    ] = None,
    dtype: Dtype = None,
    length: Annotated[int | None, option("N", "The tokens in a row, for FLOPs. Default: the limit.")] = None,
    layer: Annotated[int, option("N", "The layer to draw.")] = 0,
    ir: Annotated[bool, flag("--ir", "Also print the IR.")] = False,
    kernels: Annotated[bool, flag("--kernels", "Also list a bundle's kernels and scratch memory.")] = False,
    inputs: Inputs = None,
    html: Annotated[
        Path | None, option("FILE", "Run the model, and write a page with its errors and ranges.")
    ] = None,
    svg: Annotated[Path | None, option("FILE", "Write a diagram of one layer.")] = None,
) -> None:
    """Show a model's costs, and what each sublayer becomes on the target or in anyone's graph."""
    require_writable(filter(None, (html, svg)), [subject, spec, weights, *(inputs or ())])
    if inputs and not (html or spec):
        raise blockc.InputError("only --html runs the model, so --inputs has no effect", "add --html FILE")
    with showing_progress() as progress:
        progress("Loading the compiler", 0, 1)
        inspection = blockc.inspect(
            subject,
            spec,
            weights=weights,
            set=settings or (),
            map=names or (),
            target=target,
            dtype=dtype,
            length=length,
            inputs=inputs if inputs and spec else (),
            progress=progress,
        )
        # The summary of a graph runs it, so the views that may be refused come first.
        listings = [inspection.ir()] if ir else []
        listings += [inspection.kernels()] if kernels else []
        if svg:
            write(svg, inspection.svg(layer))
        if html:
            write(html, inspection.html(layer, inputs=inputs or (), progress=progress))
        text = "\n\n".join([inspection.summary(), *listings])
    print(text)

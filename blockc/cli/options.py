"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

BundlePath = Annotated[Path, typer.Argument(metavar="BUNDLE", help="The bundle's folder.")]
Weights = Annotated[
    str | None, typer.Option(metavar="SRC", help="A checkpoint file, folder or Hugging Face id.")
]
Dtype = Annotated[
    str | None, typer.Option(metavar="D", help="fp32; on a GPU or with inductor also fp16 or bf16.")
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a spec key. May be repeated.")
]
Against = Annotated[
    Path | None, typer.Option(metavar="GOLDEN.npz", help="Inputs and outputs recorded from your own model.")
]
RequireDevice = Annotated[
    bool, typer.Option("--require-device", help="Exit 3 if a GPU engine cannot be run here.")
]

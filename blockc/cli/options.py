"""Short forms of typer's declarations, and the parameters that several commands share."""

from pathlib import Path
from typing import Annotated

import typer


def argument(metavar: str, help: str) -> object:
    return typer.Argument(metavar=metavar, help=help)


def option(metavar: str, help: str, *names: str) -> object:
    """Without `names`, the option is named after its parameter."""
    return typer.Option(*names, metavar=metavar, help=help)


def flag(name: str, help: str) -> object:
    return typer.Option(name, help=help)


BundlePath = Annotated[Path, argument("BUNDLE", "The bundle's folder.")]
Weights = Annotated[str | None, option("SRC", "A checkpoint file, folder or Hugging Face id.")]
Dtype = Annotated[str | None, option("D", "fp32; bf16 on native, a GPU or inductor; fp16 on the last two.")]
Settings = Annotated[list[str] | None, option("KEY=VALUE", "Override a spec key. May be repeated.", "--set")]
Spec = Annotated[Path | None, option("SPEC", "What the graph should compute.", "--spec")]
Names = Annotated[
    list[str] | None, option("NAME=ROLE", "What an input or output is. May be repeated.", "--map")
]
Against = Annotated[Path | None, option("GOLDEN.npz", "Inputs and outputs recorded from your own model.")]
Inputs = Annotated[
    list[Path] | None, option("FILE", "Your own inputs: .npz, .safetensors or text. May be repeated.")
]
Name = Annotated[str | None, option("NAME", "The model's name. Default: the spec's.", "--name")]
RequireDevice = Annotated[bool, flag("--require-device", "Exit 3 if a GPU engine cannot be run here.")]
Truncate = Annotated[bool, flag("--truncate", "Cut long texts. Without it, they are refused.")]
Arch = Annotated[
    list[str] | None, option("SM", "A GPU architecture of a tensorrt-rtx plan, such as 89. May be repeated.")
]
OptimizeFor = Annotated[str | None, option("8x128", "The rows and the length that a plan is tuned for.")]

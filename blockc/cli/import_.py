"""`blockc import`."""

import shlex
from pathlib import Path
from typing import Annotated

import blockc
from blockc.cli.options import argument, flag, option
from blockc.errors import printable
from blockc.spec.document import BLANK


def command(
    source: Annotated[str, argument("SRC", "A Hugging Face id, a folder or a checkpoint.")],
    output: Annotated[
        Path | None, option("SPEC", "The spec to write. Default: NAME.yaml.", "--output", "-o")
    ] = None,
    revision: Annotated[str | None, option("REV", "A branch, tag or commit on the hub.")] = None,
    family: Annotated[
        str | None, option("FILE", "A family file of your own, or a shipped family's name.")
    ] = None,
    head: Annotated[
        str | None, option("KIND", "`none` or a kind of head, in place of the checkpoint's.")
    ] = None,
    ignore: Annotated[
        list[str] | None, option("SETTING", "A setting in config.json that has no effect. May be repeated.")
    ] = None,
    key: Annotated[
        str | None, option("KEY", "The state dict to take from a training checkpoint.", "--key")
    ] = None,
    against: Annotated[
        Path | None, option("NPZ", "Your model's inputs and outputs, to fill a draft's blanks.")
    ] = None,
    force: Annotated[bool, flag("--force", "Replace SPEC if it exists.")] = False,
) -> None:
    """Write a spec for a Hugging Face model, or draft one for a bare checkpoint."""
    path = blockc.import_model(
        source,
        output,
        revision=revision,
        family=family,
        head=head,
        ignore=ignore or (),
        key=key,
        against=against,
        force=force,
    )
    text = path.read_text(encoding="utf-8")
    advice = f"Fill in each {BLANK}, then run" if f": {BLANK}" in text else "Next, run"
    print(printable(f"{text}\nWrote {path}. {advice}: blockc compile {shlex.quote(str(path))}"))

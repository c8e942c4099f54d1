"""Resolves `patches`, and checks that the learned positions fit the image."""

import math
from dataclasses import replace

from blockc.spec import model, schema
from blockc.spec.refusals import Refuse


def resolve_patches(whole: schema.SpecSection, refuse: Refuse) -> model.Patches | None:
    """Without its norm, which depends on the block's."""
    for key, stack in (((), whole), (("encoder",), whole.encoder)):
        if stack and stack.positions and stack.positions.resize and not whole.patches:
            refuse((*key, "positions", "resize"), "there is no image to fit the table to", "remove it")
    if not (written := whole.patches):
        return None
    image = written.image[0], written.image[-1]
    patches = replace(model.Patches(**dict(written)), image=image, norm=None)
    if any(side % written.size for side in image):
        cause = f"patches of {written.size} do not tile an image of {image[0]} by {image[1]}"
        refuse(("patches", "size"), cause, "use a size that divides both sides")
    elif patches.tokens > schema.MAX_TOKENS:
        refuse(("patches", "size"), f"that makes {patches.tokens:,} tokens", "use larger patches")
    elif whole.limits.sequence not in (None, patches.tokens):
        refuse(("limits", "sequence"), f"an image always has {patches.tokens} tokens", "remove it")
    elif whole.positions and whole.positions.size:
        rows = whole.positions.size - whole.positions.offset - patches.leading_with_positions
        _check_positions(patches, rows, whole.positions.resize, refuse)
    return patches


def _check_positions(patches: model.Patches, rows: int, resize: model.Resize | None, refuse: Refuse) -> None:
    """`rows` are those of the table that are left for the patches."""
    count = math.prod(patches.grid)
    if resize and (rows < 1 or math.isqrt(rows) ** 2 != rows):
        cause = f"the table has {rows} rows for patches, which is no square grid"
        refuse(("positions", "resize"), cause, "check `positions.size` and `patches.positioned`")
    elif not resize and count > rows:
        cause = f"{count} patches need more than the {max(rows, 0)} learned positions that are left for them"
        refuse(("patches", "image"), cause, "use a smaller image, or set `positions.resize`")

"""What each target supports, as data."""

from dataclasses import dataclass, replace

from blockc.errors import InputError, listing, suggest
from blockc.ir import passes
from blockc.lowering import microsoft, standard
from blockc.lowering.rules import Rule


@dataclass(frozen=True)
class Target:
    name: str
    dtypes: tuple[str, ...]
    """The first is the default."""
    opset: int
    passes: tuple[passes.Pass, ...]
    rules: tuple[Rule, ...]
    """Tried in order, before the plain rules."""
    why_unfused: str
    """The report's reason where no rule objected, because none was a candidate."""

    def unfused(self) -> "Target":
        """Opset 17, with no shape that depends on the data: what older runtimes load."""
        kept = tuple(step for step in self.passes if step is not passes.drop_padding)
        return replace(self, opset=17, passes=kept, rules=(), why_unfused="fusion is turned off")


_PASSES = (passes.drop_padding, passes.pack_projections, passes.fuse_add_norm, passes.fuse_linear_activation)

CPU = Target(
    name="cpu",
    dtypes=("fp32",),
    opset=24,
    passes=_PASSES,
    rules=(
        microsoft.group_query_attention,
        standard.attention_by_lengths,
        standard.attention,
        # 1.3 ms against 0.3 ms for 1024 x 384, in ONNX Runtime 1.30 and 1.32, and with more rounding error.
        microsoft.skip_layer_norm.unless(lambda _: "4 times slower on a CPU than Add and LayerNormalization"),
        microsoft.skip_rms_norm,
        standard.rms_norm,
        microsoft.bias_gelu,
        microsoft.fast_gelu,
        microsoft.fused_gemm,
        microsoft.silu,
        standard.gelu,
    ),
    why_unfused="ONNX Runtime has no such kernel",
)

ONNX = Target(
    name="onnx",
    dtypes=("fp32",),
    opset=23,
    passes=_PASSES,
    rules=(standard.attention, standard.rms_norm, standard.gelu),
    why_unfused="standard ONNX has no such operator",
)

TARGETS = {target.name: target for target in (CPU, ONNX)}


def choose_target(name: str | None, dtype: str | None, fuse: bool) -> tuple[Target, str]:
    """The target and dtype as named, or the defaults. Neither is ever swapped for another."""
    if name is not None and name not in TARGETS:
        raise InputError(f"there is no target `{name}`", suggest(name, TARGETS))
    target = TARGETS[name or "cpu"]
    if dtype is not None and dtype not in target.dtypes:
        raise InputError(
            f"the target `{target.name}` cannot compute in `{dtype}`", f"use {listing(target.dtypes)}"
        )
    return target if fuse else target.unfused(), dtype or target.dtypes[0]

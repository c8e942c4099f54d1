"""How one backend wants its graphs, as data."""

from dataclasses import dataclass, replace

from blockc.dtypes import DType
from blockc.ir.passes import Pass, fuse_add_norm, fuse_linear_activation, fuse_qkv
from blockc.onnx import decompositions, experts, quantized
from blockc.onnx.attention import linear, patterns
from blockc.onnx.gaps import NodeCheck, is_not_standard
from blockc.onnx.rules import Rule

GROUPING_PASSES = (fuse_add_norm, fuse_linear_activation)
"""They mark what could be one kernel. A rule then emits that kernel, or the report says why none did."""


@dataclass(frozen=True)
class LoweringConfig:
    dtype: DType
    opset: int
    passes: tuple[Pass, ...] = ()
    rules: tuple[Rule, ...] = ()
    """Tried in order, before the decompositions that all backends share."""
    why_unfused: str = "the backend has no such kernel"
    """The report's reason where no rule objected, because none was a candidate."""
    required_rules: tuple[Rule, ...] = ()
    """Rules that keep the result right, and so apply even without fusion."""
    quantizes_experts: bool = True
    """Whether the backend's rule for experts takes quantised matrices."""
    static_cache: bool = False
    """Whether a cache is updated in place only by TensorScatter, and only at a fixed length."""
    max_step_keys: int | None = None
    """The most keys that the backend's kernel for steps takes. A longer cache is cut to its used part."""
    outlines_layers: bool = False
    """Whether each distinct layer becomes a function, for a compiler to compile once."""
    step_tokens: int = 512
    """The most tokens in one call of `decode`: enough for products at full speed, and a bound on memory."""
    unsupported: NodeCheck = is_not_standard
    """For `validate` on anyone's graph: why the runtime cannot take a node."""
    ignored: NodeCheck = lambda _: None
    """Likewise: what the runtime would take and then silently ignore."""

    def all_rules(self) -> tuple[Rule, ...]:
        shared = (
            *patterns.RULES,
            linear.linear_attention,
            experts.dense,
            quantized.dequantizing,
            quantized.embedding_dequantizing,
            *decompositions.RULES,
        )
        return self.rules + self.required_rules + shared

    def unfused(self) -> "LoweringConfig":
        """Opset 17, with no shape that depends on the data: what older runtimes load."""
        kept = tuple(step for step in self.passes if step in (fuse_qkv, *GROUPING_PASSES))
        return replace(self, opset=17, passes=kept, rules=(), why_unfused="fusion is turned off")

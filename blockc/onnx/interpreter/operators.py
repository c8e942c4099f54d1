"""Every operator except attention.

Products and fused kernels compute in fp32 and round once, as GPU kernels do. That is also far
faster than half-precision products on a CPU.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from blockc.onnx.conventions import MICROSOFT
from blockc.onnx.interpreter.table import DTYPES, common_type, operator, require

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": torch.abs,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Log": torch.log,
    "Not": torch.logical_not,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Sqrt": torch.sqrt,
    "Tanh": torch.tanh,
    "NonZero": lambda x: x.nonzero().t(),
    "Shape": lambda x: torch.tensor(x.shape),
    "Size": lambda x: torch.tensor(x.numel()),
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "Div": lambda x, y: torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc"),
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "MatMul": lambda x, y: (x.float() @ y.float()).to(x.dtype),
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mod": torch.remainder,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "Sub": torch.sub,
    "Xor": torch.logical_xor,
}
# These stay in the input's type: ONNX promises no wider accumulator, so a graph must not assume more.
_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "ReduceL2": lambda x, axes: (x * x).sum(axes, keepdim=True).sqrt(),
    "ReduceMax": lambda x, axes: x.amax(axes, keepdim=True),
    "ReduceMean": lambda x, axes: x.sum(axes, keepdim=True) / (x.numel() // x.amax(axes).numel()),
    "ReduceSum": lambda x, axes: x.sum(axes, keepdim=True, dtype=x.dtype),
}


def _unary(compute: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, /: compute(x)


def _binary(compute: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def entry(x: Tensor, y: Tensor, /) -> Tensor:
        common_type(x, y)
        return compute(x, y)

    return entry


def _reduction(compute: Callable[[Tensor, list[int]], Tensor]) -> Callable[..., Tensor]:
    def entry(
        x: Tensor, over: Tensor | None = None, /, *, axes: Sequence[int] = (), keepdims: int = 1
    ) -> Tensor:
        chosen = list(axes if over is None else over.tolist()) or list(range(x.ndim))
        return compute(x, chosen) if keepdims else compute(x, chosen).squeeze(chosen)

    return entry


for _name in _UNARY:
    operator(_name)(_unary(_UNARY[_name]))
for _name in _BINARY:
    operator(_name)(_binary(_BINARY[_name]))
for _name in _REDUCTIONS:
    operator(_name)(_reduction(_REDUCTIONS[_name]))


@operator("Cast")
def cast(x: Tensor, /, *, to: int) -> Tensor:
    require(ir.DataType(to) in DTYPES, f"a cast to {ir.DataType(to)}")
    return x.to(DTYPES[ir.DataType(to)])


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    common_type(*parts)
    return torch.cat(parts, axis)


@operator("CumSum")
def cumulative_sum(x: Tensor, axis: Tensor, /, *, exclusive: int = 0) -> Tensor:
    along = int(axis)
    shifted = torch.cat([torch.zeros_like(x.narrow(along, 0, 1)), x], along) if exclusive else x
    return shifted.narrow(along, 0, x.shape[along]).cumsum(along, dtype=x.dtype)


@operator("Flatten")
def flatten(x: Tensor, /, *, axis: int) -> Tensor:
    return x.reshape(x.shape[:axis].numel(), x.shape[axis:].numel())


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, /, *, axis: int = 0) -> Tensor:
    return x.gather(axis, indices)


@operator("TopK")
def top_k(x: Tensor, count: Tensor, /, *, axis: int = -1) -> tuple[Tensor, ...]:
    """Of equal values the first wins, as the standard says."""
    ordered = x.sort(dim=axis, descending=True, stable=True)
    return tuple(part.narrow(axis, 0, int(count.item())) for part in ordered)


@operator("Expand")
def expand(x: Tensor, shape: Tensor, /) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape.tolist()))  # type: ignore[no-untyped-call]


@operator("Gather")
def gather(x: Tensor, indices: Tensor, /, *, axis: int = 0) -> Tensor:
    # Not `x[...]`, which reads a scalar index on the host.
    gathered: Tensor = torch.ops.aten.index(x, [None] * (axis % x.ndim) + [indices])
    return gathered


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, /) -> Tensor:
    return x[indices.unbind(-1)]


@operator("Pad")
def pad(x: Tensor, pads: Tensor, /) -> Tensor:
    return functional.pad(x, pads.reshape(2, -1).t().flip(0).flatten().tolist())


@operator("Range")
def arange(start: Tensor, limit: Tensor, step: Tensor, /) -> Tensor:
    return torch.arange(start.item(), limit.item(), step.item(), dtype=common_type(start, limit, step))


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, /) -> Tensor:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())])


@operator("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, /, *, axis: int = 0) -> Tensor:
    return x.scatter(axis, indices, updates)


@operator("Slice")
def slice_(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor, /) -> Tensor:
    for start, end, axis in zip(starts.tolist(), ends.tolist(), axes.tolist(), strict=True):
        x = torch.ops.aten.slice(x, axis, start, end)
    return x


@operator("Split")
def split(x: Tensor, sizes: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(x.split_with_sizes(sizes.tolist(), axis))


@operator("Transpose")
def transpose(x: Tensor, /, *, perm: Sequence[int] = ()) -> Tensor:
    return x.permute(list(perm or reversed(range(x.ndim))))


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor, /) -> Tensor:
    rank = x.ndim + len(axes)
    for axis in sorted(axis % rank for axis in axes.tolist()):
        x = x.unsqueeze(axis)
    return x


@operator("Where")
def where(condition: Tensor, x: Tensor, y: Tensor, /) -> Tensor:
    common_type(x, y)
    return torch.where(condition, x, y)


@operator("Softmax")
def softmax(x: Tensor, /, *, axis: int = -1) -> Tensor:
    return x.softmax(axis)


@operator("Gemm")
def gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None, /, *, transB: int = 0) -> Tensor:
    product = x.float() @ (weight.float().t() if transB else weight.float())
    return _add_bias(product, bias).to(common_type(x, weight, bias))


@operator("Gelu")
def gelu(x: Tensor, /, *, approximate: str = "none") -> Tensor:
    return functional.gelu(x.float(), approximate=approximate).to(x.dtype)


@operator("BiasGelu", MICROSOFT)
def bias_gelu(x: Tensor, bias: Tensor, /) -> Tensor:
    common_type(x, bias)
    return gelu(x + bias)


@operator("FastGelu", MICROSOFT)
def fast_gelu(x: Tensor, bias: Tensor | None = None, /) -> Tensor:
    common_type(x, bias)
    return gelu(_add_bias(x, bias), approximate="tanh")


@operator("QuickGelu", MICROSOFT)
def quick_gelu(x: Tensor, /, *, alpha: float = 1.702) -> Tensor:
    return x * torch.sigmoid(alpha * x)


@operator("LayerNormalization")
def layer_norm(x: Tensor, gain: Tensor, bias: Tensor | None = None, /, *, epsilon: float = 1e-5) -> Tensor:
    normed = functional.layer_norm(x.float(), x.shape[-1:], eps=epsilon)
    return _add_bias(normed * gain, bias).to(common_type(x, gain, bias))


@operator("RMSNormalization")
def rms_norm(x: Tensor, gain: Tensor, /, *, epsilon: float = 1e-5) -> Tensor:
    return (functional.rms_norm(x.float(), x.shape[-1:], eps=epsilon) * gain).to(common_type(x, gain))


@operator("SkipLayerNormalization", MICROSOFT)
def skip_layer_norm(
    x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor | None = None, /, *, epsilon: float
) -> tuple[Tensor | None, ...]:
    common_type(x, skip)
    return layer_norm(x + skip, gain, bias, epsilon=epsilon), None, None, x + skip


@operator("SkipSimplifiedLayerNormalization", MICROSOFT)
def skip_rms_norm(x: Tensor, skip: Tensor, gain: Tensor, /, *, epsilon: float) -> tuple[Tensor | None, ...]:
    common_type(x, skip)
    return rms_norm(x + skip, gain, epsilon=epsilon), None, None, x + skip


@operator("MoE", MICROSOFT)
def mixture_of_experts(
    x: Tensor,
    scores: Tensor,
    first: Tensor,
    first_bias: Tensor | None,
    second: Tensor,
    second_bias: Tensor | None = None,
    /,
    *,
    k: int,
    activation_type: str,
    normalize_routing_weights: int,
    swiglu_fusion: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
) -> Tensor:
    common_type(x, scores, first, second)
    require(activation_type in ("relu", "silu", "swiglu"), f"MoE with {activation_type}")
    require(normalize_routing_weights and swiglu_fusion == (activation_type == "swiglu"), "MoE in this form")
    best, chosen = top_k(scores.float(), torch.tensor(k))
    routing_weights = torch.zeros(scores.shape).scatter(1, chosen, best.softmax(1))
    mixed = torch.zeros(x.shape)
    for expert in sorted(set(chosen.flatten().tolist())):
        tokens = (chosen == expert).any(1)
        hidden = gemm(x[tokens], first[expert], None if first_bias is None else first_bias[expert], transB=1)
        if activation_type == "swiglu":
            hidden = quick_gelu(hidden[:, ::2], alpha=activation_alpha) * (hidden[:, 1::2] + activation_beta)
        else:
            hidden = getattr(functional, activation_type)(hidden)
        result = gemm(hidden, second[expert], None if second_bias is None else second_bias[expert], transB=1)
        mixed[tokens] += result * routing_weights[tokens, expert, None]
    return mixed.to(x.dtype)


def _add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias

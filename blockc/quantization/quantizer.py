"""Runs the reference a stage at a time, and quantises each projection for the inputs that it receives."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from blockc.dtypes import FP8, DType
from blockc.errors import InputError, suggest
from blockc.frontend.weights import Parameters
from blockc.frontend.weights.tensors import torch_dtype
from blockc.progress import Progress
from blockc.quantization.formats import Format
from blockc.quantization.matrix import Quantized, round_activations
from blockc.quantization.rounding import quantize_matrix
from blockc.spec.parameters import ties
from blockc.verify.products import fast_linear
from blockc.verify.reference_runner import Reference, Stage
from blockc.verify.rows import Row

KINDS = ("int8", "int4", FP8)

# A projection whose result moves by more than this, relative to its size, stays unquantised.
_MAX_ERROR = {8: 0.05, 4: 0.35}
_MAX_FP8_ERROR = 0.1
"""Rounding both operands to three bits of mantissa moves any product by about 4%."""
_MAX_OUTLIERS = 16
_INPUT_ZEROS = (128, 96, 64, 48, 32, 24, 16)
_SAMPLED_TOKENS = 512
_READS_THE_INPUT_OF = {"key": "query", "value": "query", "gate": "up"}


@dataclass(frozen=True)
class Request:
    format: Format
    dtype: DType
    keep_wide: Sequence[str]
    """Projections or stages, where `*` matches anything."""
    takes_experts: bool


@torch.no_grad()
def quantize(
    reference: Reference, rows: Sequence[Row], request: Request, progress: Progress
) -> tuple[Parameters, dict[str, str]]:
    """Returns all parameters, and the reason for each projection that stays unquantised."""
    spec = reference.spec
    parameters = dict(reference.parameters)
    wide: dict[str, str] = {}
    groups = {stage.name: _groups(stage, spec.generates) for stage in reference.stages()}
    projections = [name for own in groups.values() for names in own.values() for name in names]
    kept = _matching(request.keep_wide, projections)
    seen: dict[str, list[Tensor]] = defaultdict(list)

    def capture(name: str, _: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
        seen[name].append(inputs[0].flatten(0, -2))
        return inputs[0][:, :1] if name == "head.output" else inputs[0]  # nothing reads the logits

    def watch(stage: Stage) -> None:
        progress("Quantising", list(groups).index(stage.name), len(groups))
        for first in groups[stage.name]:
            part = stage.module.get_submodule(first.removeprefix(f"{stage.name}."))
            part.register_forward_pre_hook(partial(capture, first))

    for stage, _, _ in reference.walk(rows, watch):
        for first, names in groups[stage.name].items():
            wide |= dict.fromkeys(kept.intersection(names), "as asked")
            matrices = {name: parameters[f"{name}.weight"].load() for name in names if name not in kept}
            x = torch.cat(seen.pop(first)) if first in seen else None
            with torch.autocast("cpu", enabled=False):
                result = _quantize_together(matrices, x, request) if matrices else {}
            if isinstance(result, str):
                wide |= dict.fromkeys(matrices, result)
            else:
                parameters |= {f"{name}.weight": matrix for name, matrix in result.items()}
    if table := (tied := ties(spec)).get("head.output.weight"):
        names = [table, *(name for name in tied if tied[name] == table)]
        parameters |= dict.fromkeys(names, parameters["head.output.weight"])
    return parameters, dict(sorted(wide.items()))


def _groups(stage: Stage, generates: bool) -> dict[str, list[str]]:
    """The projections that share an input, keyed by one of them. Skips routers, adapters and small heads."""
    groups: dict[str, list[str]] = {}
    for name, part in stage.module.named_modules(prefix=stage.name):
        scope, _, leaf = name.rpartition(".")
        is_large = "layers." in name and leaf != "router" and not scope.endswith(".adapter")
        if isinstance(part, torch.nn.Linear) and (is_large or (generates and name == "head.output")):
            reads_memory = scope.endswith("cross_attention") and leaf in ("key", "value")
            first = "key" if reads_memory else _READS_THE_INPUT_OF.get(leaf, leaf)
            groups.setdefault(f"{scope}.{first}", []).append(name)
    return groups


def _matching(patterns: Sequence[str], names: list[str]) -> set[str]:
    kept = set()
    for pattern in patterns:
        found = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not found:
            raise InputError(f"--keep-wide `{pattern}` matches no projection", suggest(pattern, names))
        kept.update(found)
    return kept


def _quantize_together(
    matrices: dict[str, Tensor], x: Tensor | None, request: Request
) -> dict[str, Quantized] | str:
    """Quantises matrices that share the input `x`, or returns the reason why they stay unquantised."""
    matrix = torch.cat(list(matrices.values()))
    dtype = torch_dtype(request.dtype)
    if not request.takes_experts and ".experts." in next(iter(matrices)):
        return "since this target's experts take no quantised weights"
    if not (format := request.format.fitted(matrix.shape[1])):
        return f"since their inputs are no multiple of {request.format.smallest_block}"
    scale_type = torch.float32 if format.activations == "token" else dtype
    scale_type = torch.bfloat16 if format.has_bf16_scales else scale_type
    if x is None or not len(x):  # an expert that no token reached
        whole = quantize_matrix(matrix, None, format, scale_type)
    else:
        sample = x[:: 1 + len(x) // _SAMPLED_TOKENS]
        if format.activations == "token" and not format.is_float:
            # On a GPU, outliers cost further passes over the result, so a product does without if it can.
            for outliers in (0, _MAX_OUTLIERS) if format.has_signed_inputs else (_MAX_OUTLIERS,):
                whole = _quantize_per_token(matrix, x, format, dtype, outliers)
                if _product_error(whole, matrix, sample) <= _MAX_ERROR[format.bits] / 2:
                    break
        else:  # with 8 bits and a scale for each block, there is almost no error to compensate
            moments = _moments(x) if format.bits < 8 or not format.block else None
            whole = quantize_matrix(matrix, moments, format, scale_type)
        error = _product_error(whole, matrix, sample)
        if not error <= (_MAX_FP8_ERROR if format.is_float else _MAX_ERROR[format.bits]):
            return "since they are sensitive"
    bounds = pairwise(accumulate(map(len, matrices.values()), initial=0))
    return {name: whole.rows(*rows) for name, rows in zip(matrices, bounds, strict=True)}


def _quantize_per_token(
    matrix: Tensor, x: Tensor, format: Format, dtype: torch.dtype, max_outliers: int
) -> Quantized:
    """One scale must serve a whole token, so outlier channels stay in `dtype` (LLM.int8, arXiv 2208.07339).

    Smoothing moves part of each other channel's range into its weights (SmoothQuant, arXiv 2211.10438).
    """
    width = matrix.shape[1]
    outliers = x.abs().amax(0).topk(min(max_outliers, -(-width // 16))).indices.sort().values
    rest, x = matrix.index_fill(1, outliers, 0), x.index_fill(1, outliers, 0)

    def size(values: Tensor) -> Tensor:
        sizes = (values.abs().amax(0) * values.square().mean(0).sqrt()).sqrt()
        return sizes.clamp(min=1e-15 + 0.05 * float(sizes.median()))

    balance = (size(rest) / size(x)).sqrt()
    smoothing = (balance / balance.median()).clamp(2**-10, 2**10)
    sample = x[:: 1 + len(x) // _SAMPLED_TOKENS] * smoothing
    zeros = _INPUT_ZEROS if format.has_unsigned_inputs else _INPUT_ZEROS[:1]
    return replace(
        quantize_matrix(rest, _moments(x), format, torch.float32, smoothing),
        smoothing=smoothing.index_fill(0, outliers, 0),
        input_zero=min(zeros, key=lambda zero: _error(round_activations(sample, width, zero), sample)),
        outliers=outliers if max_outliers else None,
        outlier_weights=matrix[:, outliers].to(dtype).float() if max_outliers else None,
    )


def _product_error(quantized: Quantized, matrix: Tensor, x: Tensor) -> float:
    return _error(fast_linear(quantized.rounded_input(x), quantized.load()), fast_linear(x, matrix))


def _moments(x: Tensor) -> Tensor:
    """The mean of each token's outer product. It is symmetric, so one of its quarters is copied."""
    channels, half = x.t().contiguous(), x.shape[1] // 2
    upper, corner = fast_linear(channels[:half], channels), fast_linear(channels[half:], channels[half:])
    return torch.cat([upper, torch.cat([upper[:, half:].t(), corner], 1)]).div_(len(x))


def _error(found: Tensor, exact: Tensor) -> float:
    """The root mean square over tokens of each one's relative error."""
    sizes = exact.square().sum(1)
    floor = 1e-30 + 0.01 * float(sizes.median())
    return math.sqrt(((found - exact).square().sum(1) / sizes.clamp(min=floor)).mean())

"""Rounds one matrix so that its product with typical inputs changes as little as it can.

Each block's scale is the best of several candidates. Columns are then rounded in turn, and later columns
compensate for the error (GPTQ, arXiv 2210.17323).
"""

import torch
from torch import Tensor

from blockc.quantization.formats import Format
from blockc.quantization.matrix import MAX_IN_A_PAIR, Quantized, code_type, nearest_fp8

# A few thousand tokens say little about how a thousand inputs vary together.
_SHRINKAGE = 0.1
_DAMPING = 0.01
_COLUMNS_AT_ONCE = 64
# The search for scales takes a few rows at a time, which stay in the CPU's cache.
_CACHED_ELEMENTS = 2**17
_CLIPPINGS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.74, 0.68)


def quantize_matrix(
    matrix: Tensor,
    moments: Tensor | None,
    format: Format,
    dtype: torch.dtype,
    smoothing: Tensor | None = None,
) -> Quantized:
    """`moments` is the mean of x times x transposed over the inputs. Scales are exact in `dtype`."""
    if smoothing is not None:
        matrix = matrix / smoothing
        moments = None if moments is None else moments * torch.outer(smoothing, smoothing)
    if moments is not None and not moments.diagonal().mean() > 0:
        moments = None
    block = format.block or matrix.shape[1]
    energy = torch.ones(matrix.shape[1])
    if moments is not None:
        energy = moments.diagonal() / moments.diagonal().mean()
    chunks = torch.split(matrix, max(1, _CACHED_ELEMENTS // matrix.shape[1]))
    grids = [_best_grid(rows, energy, block, format, dtype) for rows in chunks]
    scales, zero_points = (torch.cat(each) for each in zip(*grids, strict=True))
    if moments is None and format.has_unsigned_inputs:
        moments = torch.eye(matrix.shape[1])
    if moments is None:
        blocks = torch.unflatten(matrix, 1, (-1, block))
        qweight = _nearest(blocks, scales[..., None], zero_points[..., None], format).flatten(1)
    else:
        qweight = _gptq(matrix, moments, scales, zero_points, block, format)
    return Quantized(format, qweight.to(code_type(format)), scales, zero_points.to(torch.int8), smoothing)


def _nearest(values: Tensor, scales: Tensor, zero_points: Tensor, format: Format) -> Tensor:
    if format.is_float:
        return nearest_fp8(values / scales)
    return (values / scales).round_().add_(zero_points).clamp_(*format.qrange)


def _best_grid(
    matrix: Tensor, energy: Tensor, block: int, format: Format, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    blocks = torch.unflatten(matrix, 1, (-1, block))
    weights = energy.reshape(-1, block) + _DAMPING
    lowest, highest = format.qrange
    least, most = blocks.aminmax(dim=-1, keepdim=True)
    least, most = least.clamp(max=0), most.clamp(min=0)
    trials = []
    for clipping in _CLIPPINGS if format.bits < 8 else _CLIPPINGS[:1]:
        if format.has_zero_points:
            scales = (most - least) / (highest - lowest)
        else:
            scales = torch.maximum(most / highest, least / lowest)
        if format.has_unsigned_inputs:
            pairs = torch.unflatten(torch.nn.functional.pad(blocks, (0, block % 2)), -1, (-1, 2)).sum(-1)
            scales = torch.maximum(scales, pairs.abs().amax(-1, keepdim=True) / MAX_IN_A_PAIR)
        scales = (scales * clipping).clamp(min=torch.finfo(dtype).tiny * 2**-8)
        scales = scales.to(dtype).float().clamp(min=1e-30)
        zero_points = torch.zeros_like(scales)
        if format.has_zero_points:
            middle = (lowest + highest) / 2 - (most + least) * clipping / 2 / scales
            zero_points = middle.round().clamp(lowest, highest)
        errors = _nearest(blocks, scales, zero_points, format).sub_(zero_points).mul_(scales).sub_(blocks)
        trials.append((errors.square_().mul_(weights).sum(-1, keepdim=True), scales, zero_points))
    errors, scales, zero_points = (torch.cat(each, dim=-1) for each in zip(*trials, strict=True))
    best = errors.argmin(dim=-1, keepdim=True)
    return scales.gather(-1, best)[..., 0], zero_points.gather(-1, best)[..., 0]


@torch.inference_mode()  # it makes each of the many small operators cheaper
def _gptq(
    matrix: Tensor, moments: Tensor, scales: Tensor, zero_points: Tensor, block: int, format: Format
) -> Tensor:
    """The inputs with most energy come first, while many columns are left to compensate for their error."""
    energy = moments.diagonal()
    order = energy.argsort(descending=True, stable=True)
    damping = _SHRINKAGE * energy + _DAMPING * energy.median() + 1e-6 * energy.mean()
    backwards = order.flip(0)
    damped = moments.index_select(0, backwards).index_select(1, backwards)
    damped.diagonal().add_(damping[backwards])
    # With damped = U D U' and U upper unitriangular, column k takes U[j, k] of column j's error.
    lower = torch.linalg.cholesky(damped)
    shares = lower.div_(lower.diagonal().clone()).t().flip(0, 1)  # U's transpose, whose rows are contiguous
    columns = matrix.t().contiguous().index_select(0, order)
    qweight = torch.zeros(matrix.shape[1] + 1, len(matrix), dtype=code_type(format))
    by_block = list(zip(scales.t().contiguous(), zero_points.t().contiguous(), strict=True))
    for start in range(0, len(order), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(order))
        own = columns[start:end]
        targets = torch.addmm(own, shares[start:end, :start], columns[:start])
        # A column takes the errors of earlier columns alone.
        within = shares[start:end, start:end].tril(-1)
        for original, column, target, share in zip(
            order[start:end].tolist(), own, targets, within, strict=True
        ):
            scale, zero_point = by_block[original // block]
            rounded = _nearest(target.addmv_(own.t(), share), scale, zero_point, format)
            if format.has_unsigned_inputs:
                partner = qweight[original ^ 1].float()
                rounded.clamp_(-MAX_IN_A_PAIR - partner, MAX_IN_A_PAIR - partner)
            qweight[original] = rounded
            column.addcmul_(rounded.sub_(zero_point), scale, value=-1)  # the column now holds its error
    return qweight[:-1].t().contiguous()

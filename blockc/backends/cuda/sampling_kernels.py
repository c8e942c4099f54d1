"""Triton kernels that choose each row's next token, as `Draw.choose` does on the host, and with no sort.

Weights are computed in float64 and then held as 64-bit integers. Sums of those are exact in any order, so
a seed gives the same token on every GPU. All kernels take the same arguments:

    logits   float32 [rows, vocab]
    draws    float64 [rows, 4]: temperature, top-k, top-p and the uniform number
    weights  int64 [rows, 2, vocab], scratch: each token's weight, and the candidates of a bisection
    chosen   int64 [rows], the result
"""

# Triton's types exist only while it compiles a kernel.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def find_likeliest(
    logits: tl.tensor, draws: tl.tensor, weights: tl.tensor, chosen: tl.tensor, vocab: int, TILE: tl.constexpr
) -> None:
    """One program for each row. It gives -1 if the row holds NaN or +infinity."""
    row = tl.program_id(0).to(tl.int64)
    highest = tl.full([TILE], float("-inf"), tl.float32)
    places = tl.zeros([TILE], tl.int32)
    for start in range(0, vocab, TILE):
        ids = start + tl.arange(0, TILE)
        x = tl.load(logits + row * vocab + ids, ids < vocab, float("-inf"))
        x = tl.where(x == x, x, float("inf"))
        places = tl.where(x > highest, ids, places)
        highest = tl.maximum(x, highest)
    best = tl.max(highest, 0)
    first = tl.min(tl.where(highest == best, places, vocab), 0)
    tl.store(chosen + row, tl.where(tl.abs(best) < float("inf"), first, -1))


@triton.jit
def weigh(
    logits: tl.tensor, draws: tl.tensor, weights: tl.tensor, chosen: tl.tensor, vocab: int, TILE: tl.constexpr
) -> None:
    """One program for each tile of each row, since most GPUs are slow in float64."""
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(draws + 4 * row)
    likeliest = tl.load(chosen + row)
    if (temperature > 0) & (likeliest >= 0):
        ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
        x = tl.load(logits + row * vocab + ids, ids < vocab, float("-inf")).to(tl.float64)
        highest = tl.load(logits + row * vocab + likeliest).to(tl.float64)
        heaviest = (tl.full([], 2**62, tl.int64) // vocab).to(tl.float64)  # so that no sum overflows
        weight = tl.exp((x - highest) / temperature) * heaviest
        tl.store(weights + row * 2 * vocab + ids, weight.to(tl.int64), ids < vocab)


@triton.jit
def draw(
    logits: tl.tensor, draws: tl.tensor, weights: tl.tensor, chosen: tl.tensor, vocab: int, TILE: tl.constexpr
) -> None:
    """One program for each row."""
    row = tl.program_id(0).to(tl.int64)
    likeliest = tl.load(chosen + row)
    if (tl.load(draws + 4 * row) > 0) & (likeliest >= 0):
        top_k = tl.load(draws + 4 * row + 1).to(tl.int64)
        top_p = tl.load(draws + 4 * row + 2)
        uniform = tl.load(draws + 4 * row + 3)
        own = weights + row * 2 * vocab
        heaviest = tl.load(own + likeliest)
        lightest = tl.full([], 1, tl.int64)
        if (top_k > 0) & (top_k < vocab):
            lightest = _threshold(own, vocab, lightest, heaviest, top_k, True, TILE)
        if top_p < 1:
            needed = tl.ceil(top_p * _total(own, vocab, lightest, TILE).to(tl.float64)).to(tl.int64)
            lightest = _threshold(own, vocab, lightest, heaviest, needed, False, TILE)
        total = _total(own, vocab, lightest, TILE)
        target = tl.minimum((uniform * total.to(tl.float64)).to(tl.int64), total - 1)
        tl.store(chosen + row, _first_past(own, vocab, lightest, target, TILE))


@triton.jit
def _kept(weights: tl.tensor, vocab: int, lightest: tl.tensor, start: int, TILE: tl.constexpr) -> tl.tensor:
    ids = start + tl.arange(0, TILE)
    tile = tl.load(weights + ids, ids < vocab, 0)
    return tl.where(tile >= lightest, tile, 0)


@triton.jit
def _total(weights: tl.tensor, vocab: int, lightest: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    sums = tl.zeros([TILE], tl.int64)
    for start in range(0, vocab, TILE):
        sums += _kept(weights, vocab, lightest, start, TILE)
    return tl.sum(sums, 0)


@triton.jit
def _threshold(
    weights: tl.tensor,
    vocab: int,
    low: tl.tensor,
    high: tl.tensor,
    needed: tl.tensor,
    BY_COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest weight such that the tokens at least that heavy reach the `needed` count, or sum.

    A bisection on a logarithmic scale. Its bounds move to weights that occur, so it ends in few passes.
    Each pass copies the weights between the bounds side by side, and the next reads only those.
    """
    first = tl.full([], 0, tl.int32)
    candidates = first + vocab
    while low < high:
        middle = tl.sqrt(low.to(tl.float32) * high.to(tl.float32)).to(tl.int64)
        pivot = tl.where((low < middle) & (middle <= high), middle, (low + high + 1) // 2)
        reached = tl.zeros([TILE], tl.int64)
        above = tl.zeros([TILE], tl.int64) + high
        below = tl.zeros([TILE], tl.int64) + low
        copied = tl.full([], 0, tl.int32)
        start = tl.full([], 0, tl.int32)
        while start < candidates:
            tile = _kept(weights + first, candidates, low, start, TILE)
            tile = tl.where(tile <= high, tile, 0)
            is_above = tile >= pivot
            reached += tl.where(is_above, 1 if BY_COUNT else tile, 0)
            above = tl.where(is_above, tl.minimum(above, tile), above)
            below = tl.where(is_above, below, tl.maximum(below, tile))
            stays = (tile > 0).to(tl.int32)
            tl.debug_barrier()  # the copy may overwrite this tile
            tl.store(weights + vocab + copied + tl.cumsum(stays, 0) - 1, tile, tile > 0)
            copied += tl.sum(stays, 0)
            start += TILE
        tl.debug_barrier()
        first, candidates = tl.zeros([], tl.int32) + vocab, copied
        if tl.sum(reached, 0) >= needed:
            low = tl.min(above, 0)
        else:
            high = tl.max(below, 0)
            needed -= tl.sum(reached, 0)
    return low


@triton.jit
def _first_past(
    weights: tl.tensor, vocab: int, lightest: tl.tensor, target: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The first token at which the running sum of the kept weights exceeds `target`."""
    start = tl.full([], 0, tl.int32)
    tile = _kept(weights, vocab, lightest, start, TILE)
    while tl.sum(tile, 0) <= target:
        target -= tl.sum(tile, 0)
        start += TILE
        tile = _kept(weights, vocab, lightest, start, TILE)
    return start + tl.sum((tl.cumsum(tile, 0) <= target).to(tl.int32), 0)

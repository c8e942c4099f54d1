"""Routing for a mixture of experts. Between `Dispatch` and `Combine`, an expert is an MLP like any other."""

import math
from dataclasses import dataclass

from blockc.backends.native.codegen.language import (
    I8,
    Index,
    Mask,
    Pointer,
    Value,
    Variable,
    fma,
    loop,
    sum_row,
    vectors,
    when,
)
from blockc.backends.native.codegen.mathematics import LOG2_E, exp2
from blockc.backends.native.kernels.base import Buffer, Kernel, Size, scratch
from blockc.backends.native.kernels.rows import Stage


@dataclass(frozen=True)
class Route(Stage):
    """A token's best experts, and their shares. Of equal scores the first wins."""

    scores: Buffer
    renormalize: bool
    shares: Buffer
    result: Buffer

    def run(self, row: Value) -> None:
        scores, shares, chosen = self.scores.row(row), self.shares.row(row), self.result.row(row)
        experts, top_k = self.scores.width, self.result.width
        is_taken = scratch(experts, I8)
        for expert in loop(0, experts):
            is_taken[expert] = 0
        for rank in loop(0, top_k):
            best, highest = Variable(-1), Variable(-math.inf)
            for expert in loop(0, experts):
                with when(is_taken[expert].equals(0) & ((best.value < 0) | (scores[expert] > highest.value))):
                    best.value = expert
                    highest.value = scores[expert]
            is_taken[best.value] = 1
            chosen[rank] = best.value
            shares[rank] = highest.value
        top = shares[0]

        def weights(x: Pointer, column: Index, mask: Mask) -> Value:
            return exp2((x.load(column, mask) - top) * LOG2_E)

        among, count = (shares, top_k) if self.renormalize else (scores, experts)
        total = sum_row(count, lambda column, mask: weights(among, column, mask))
        for column, mask in vectors(top_k):
            shares.store(column, weights(shares, column, mask) / total, mask)


@dataclass(frozen=True)
class Dispatch(Kernel):
    """Lists the tokens that chose one expert."""

    chosen: Buffer
    shares: Buffer
    rows: Size
    expert: Size
    count: Size
    own_tokens: Buffer
    own_shares: Buffer

    def jobs(self) -> int:
        return 1

    def run(self, job: Value) -> None:
        count = Variable(0)
        for token in loop(0, self.rows.value):
            for rank in loop(0, self.chosen.width):
                with when(self.chosen.row(token)[rank].equals(self.expert.value)):
                    self.own_tokens[count.value] = token
                    self.own_shares[count.value] = self.shares.row(token)[rank]
                    count.value += 1
        self.count.set(count.value)


@dataclass(frozen=True)
class Combine(Stage):
    """Adds an expert's share to each of its tokens."""

    x: Buffer
    tokens: Buffer
    shares: Buffer
    result: Buffer

    def run(self, row: Value) -> None:
        total = self.result.row(self.tokens[row])
        for column, mask in vectors(self.x.width):
            total.store(
                column,
                fma(self.x.row(row).load(column, mask), self.shares[row], total.load(column, mask)),
                mask,
            )

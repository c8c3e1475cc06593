"""What attention does to a block of scores between its products: mask, softmax and dropout."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxgrad.codegen import Kernel, Pointer, Vec, formulas, select
from onnxgrad.codegen.vector import Ramp
from onnxgrad.dtypes import BOOL, F32, U32, U64, DType
from onnxgrad.ops import Keep

#: Vectors at a time. The generator gives two.
UNROLL = 2
#: A logit that a mask has brought this low has a weight of exactly 0, beside any that it has not.
HIDDEN = -1e30


@dataclass(frozen=True)
class Weighting:
    mask: DType | None  #: Floats are added, and booleans say which scores are not `fill`.
    clears_nan: bool
    drops: bool
    is_small: bool  #: Every weight's index is below 2**32.


class Rows:
    """The rows of a block: those of `mask`, and of `scores`, which are `pitch` apart."""

    def __init__(self, k: Kernel, form: Weighting, mask: Any, first: Vec, count: Vec) -> None:
        self.k, self.form, self.lanes = k, form, UNROLL * k.target.lanes(F32)
        self.mask, self.first, self.count = mask, first, count
        self.keys = self._seen() if form.mask is not None else k.word("keys")

    def _mask(self, row: Vec, key: Vec, inside: Vec) -> Vec:
        mask: Vec = (self.mask + row * self.k.word("mask.row") + key).load(self.lanes, inside)
        return mask

    def _seen(self) -> Vec:
        """How many keys the block needs. Later ones, such as a causal mask's, are all hidden."""
        k, keys = self.k, self.k.word("keys")
        seen = k.variable(0)
        for row in k.range(0, select(k.word("mask.row").equals(0), k.constant(1), self.count)):
            end = k.variable((keys + (self.lanes - 1)) & -self.lanes)
            for _ in k.loop():
                inside = k.first_lanes(keys - end.value + self.lanes, self.lanes)
                mask = self._mask(row, end.value - self.lanes, inside)
                shown = (
                    mask | (k.word("fill", F32) > HIDDEN)
                    if mask.dtype == BOOL
                    else ~(mask < HIDDEN)
                )
                k.leave_if((shown & inside).any())
                end.value -= self.lanes
                k.leave_if(end.value <= 0)
            # A row that is all hidden may still weigh every key alike.
            seen.value = seen.value.at_least(select(end.value > 0, end.value, keys))
        return seen.value.at_most(keys)

    def _steps(self) -> Iterator[tuple[Vec, Vec]]:
        for key in self.k.range(0, self.keys, self.lanes):
            yield key, self.k.first_lanes(self.keys - key, self.lanes)

    def _exponentiate(self, row: Vec, scores: Pointer) -> Vec:
        """In place. Gives the factor that makes weights of them."""
        k, lanes = self.k, self.lanes
        peaks = k.variable(np.finfo(F32).min, F32, lanes)
        for key, inside in self._steps():
            logits = (scores + key).load(lanes) * k.word("scale", F32)
            if self.form.mask == BOOL:
                logits = select(self._mask(row, key, inside), logits, k.word("fill", F32))
            elif self.form.mask is not None:
                logits += self._mask(row, key, inside)
            logits = select(inside, logits, -math.inf)
            (scores + key).store(logits)
            peaks.value = peaks.value.at_least(logits)
        peak, totals = peaks.value.fold(Vec.at_least), k.variable(0, F32, lanes)
        for key, _ in self._steps():
            power = formulas.exp_of_nonpositive((scores + key).load(lanes) - peak)
            (scores + key).store(power)
            totals.value += power
        total = totals.value.fold(Vec.__add__)
        return 1 / select(total.equals(0), 1, total)

    def _weights(self, scores: Pointer, factor: Vec) -> Vec:
        weights = scores.load(self.lanes) * factor
        return select(factor.equals(factor), weights, 0) if self.form.clears_nan else weights

    def _dropped(self, weights: Vec, row: Vec, key: Vec) -> Vec:
        if not self.form.drops:
            return weights
        k, start = self.k, (self.first + row) * self.k.word("keys") + key
        index = Ramp(start, self.lanes) if self.form.is_small else start + k.iota(self.lanes)
        kept = Keep().scalar(k.buffer("key", U64)[0], index, k.word("threshold", U32))
        return select(kept, weights * k.word("boost", F32), 0)

    def weigh(self, block: Pointer) -> None:
        """Turn scores into weights, after dropout."""
        for row in self.k.range(0, self.count):
            scores = block + row * self.k.word("pitch")
            factor = self._exponentiate(row, scores)
            for key, _ in self._steps():
                weights = self._weights(scores + key, factor)
                (scores + key).store(self._dropped(weights, row, key))

    def weigh_back(self, block: Pointer, gradients: Pointer, spare: Pointer) -> None:
        """As `weigh`, and turn the weights' gradients into the scores'. `spare` holds a row."""
        k, lanes = self.k, self.lanes
        for row in k.range(0, self.count):
            scores, slopes = (x + row * k.word("pitch") for x in (block, gradients))
            factor, sums = self._exponentiate(row, scores), k.variable(0, F32, lanes)
            for key, inside in self._steps():
                weights = self._weights(scores + key, factor)
                dropped = self._dropped(weights, row, key)
                product = select(inside, dropped * (slopes + key).load(lanes), 0)
                for place, vector in (scores, dropped), (slopes, product), (spare, weights):
                    (place + key).store(vector)
                sums.value += product
            total = sums.value.fold(Vec.__add__)
            for key, inside in self._steps():
                slope = (spare + key).load(lanes).fma(-total, (slopes + key).load(lanes))
                if self.form.mask == BOOL:
                    slope = select(self._mask(row, key, inside), slope, 0)
                (slopes + key).store(slope * k.word("scale", F32))

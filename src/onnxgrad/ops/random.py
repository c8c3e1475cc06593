"""Counter-based randomness: a bit is a pure function of a key and an element's logical index."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnxgrad.codegen import Vec, select
from onnxgrad.codegen.vector import Ramp
from onnxgrad.dtypes import BF16, BOOL, U32, U64, Array, DType, widened
from onnxgrad.ir import Shape
from onnxgrad.ops.base import Elementwise
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.leaves import arange, literal
from onnxgrad.ops.promotion import broadcast
from onnxgrad.ops.shifts import shift_right
from onnxgrad.ops.transcendental import cos, log, sqrt

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def _convert(x: Any, dtype: DType) -> Any:
    if isinstance(x, Vec):
        return x.to(dtype)
    return (x if isinstance(x, Tensor) else np.asarray(x)).astype(dtype)


def _rotate(x: Any, bits: int) -> Any:
    return x.rotate_left(bits) if isinstance(x, Vec) else (x << bits) | (x >> (32 - bits))


def _words(x: Any) -> tuple[Any, Any]:
    return _convert(x, U32), _convert(x >> 32, U32)


def threefry(key: tuple[Any, Any], counter: tuple[Any, Any]) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), on uint32 arrays, tensors or `Vec`s."""
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = _rotate(b, bits) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a, b


def random_words(key: Any, counter: Any) -> tuple[Any, Any]:
    """One block of the generator, from integers of 64 bits."""
    return threefry(_words(key), _words(counter))


class FoldIn(Elementwise):
    """A new 64-bit key from a key and a number."""

    accepts = frozenset({U64})
    cost = 75

    def scalar(self, key: Any, data: Any) -> Any:
        low, high = random_words(key, data)
        return _convert(low, U64) | (_convert(high, U64) << 32)

    evaluate = scalar


class Keep(Elementwise):
    """Whether element `index` of the stream `key` is at least `threshold`.

    Elements 2n and 2n + 1 are the two words of the generator's block n.
    """

    cost = 40

    def result_dtype(self, key: DType, index: DType, threshold: DType) -> DType:
        return BOOL

    def evaluate(self, key: Array, index: Array, threshold: Array) -> Any:
        even, odd = random_words(key, index >> 1)
        return np.where(index & 1, odd, even) >= threshold

    def scalar(self, key: Vec, index: Vec, threshold: Vec) -> Vec:
        if isinstance(index, Ramp) and key.lanes == 1:
            pairs = index.lanes // 2
            start = index.start.to(U32)
            blocks = ((start + 1) >> 1) + Vec.iota(index.emitter, U32, pairs)
            even, odd = threefry(_words(key), (blocks, blocks.like(0)))
            bits: Vec = even.interleave(odd, range(pairs))
            # After an odd start they come one lane later, behind the end of the block before.
            _, first = threefry(_words(key), (start >> 1, start.like(0)))
            later = bits.shuffle([index.lanes, *range(index.lanes - 1)], first.splat(index.lanes))
            bits = select((start & 1).to(BOOL), later, bits)
        else:
            even, odd = random_words(key, index >> 1)
            bits = select((index & 1).to(BOOL), odd, even)
        return bits >= threshold


def fold_in(key: Tensor, data: Tensor) -> Tensor:
    return FoldIn().apply(*broadcast(key, data.astype(U64)))


def keep_threshold(ratio: float) -> int:
    return min(round(ratio * 2**32), 2**32 - 1)


def keep_mask(key: Tensor, shape: Shape, ratio: float) -> Tensor:
    """True with probability 1 - ratio, for a ratio below 1."""
    index = arange(math.prod(shape)).reshape(shape)
    return Keep().apply(*broadcast(key, index, literal(keep_threshold(ratio), U32)))


def uniform(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """In [0, 1), with as many random bits as `dtype` holds exactly: so none rounds up to 1."""
    digits = 8 if dtype == BF16 else np.finfo(dtype).nmant + 1
    bits = shift_right(fold_in(key, arange(math.prod(shape)).reshape(shape)), 64 - digits)
    return (bits.astype(widened(dtype)) * 2.0**-digits).astype(dtype)


def normal(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Standard normal, by Box and Muller's transform."""
    u, v = (uniform(fold_in(key, literal(n, U64)), shape, widened(dtype)) for n in range(2))
    return (sqrt(-2 * log(1 - u)) * cos(math.tau * v)).astype(dtype)

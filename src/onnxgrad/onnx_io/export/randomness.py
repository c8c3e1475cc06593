"""Exports of the random ops.

Bits that follow from a seed are computed by the same generator, in integer ops, and so are the
same in any runtime. Where there is no seed, dropout is ONNX's own, which is much faster.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import BOOL, F32, F64, U64
from onnxgrad.ir import Graph, Op, Value, rebuild, same
from onnxgrad.onnx_io.export.builder import Builder
from onnxgrad.onnx_io.export.table import lowers, writes
from onnxgrad.ops import Tensor
from onnxgrad.ops.dropouts import Dropout
from onnxgrad.ops.random import FoldIn, Keep, random_words

_KEY_BITS = 52


def fresh_key(g: Builder) -> str:
    """It differs at every run. From Dropout, the one random op that runtimes have in any opset."""
    settings = g.constant([1] * _KEY_BITS, F32), g.constant(0.5, F32), g.constant(True, BOOL)
    bits = g.cast(g.several("Dropout", settings, 2)[1], BOOL, F64)
    return g.cast(
        g.node("MatMul", bits, g.constant([2**n for n in range(_KEY_BITS)], F64)), F64, U64
    )


@lowers(FoldIn)
def fold_in(op: FoldIn, key: Tensor, data: Tensor) -> Any:
    return op.evaluate(key, data)


@lowers(Keep)
def keep(op: Op, key: Tensor, index: Tensor, threshold: Tensor) -> Tensor:
    even, odd = random_words(key, index.astype(U64) >> 1)
    return ops.where((index & 1) == 1, odd, even) >= threshold


@dataclass(frozen=True)
class UnseededDropout(Dropout):
    """Any mask will do, as long as all that have its key get the same one."""


def with_unseeded_dropout(graph: Graph, entropy: Value) -> Graph:
    """Loops are left out: a gradient's loop draws the masks again, from their keys."""
    fresh = {entropy}

    def visit(old: Value, inputs: list[Value]) -> Value:
        op = old.op
        if old.type.dtype == U64 and not fresh.isdisjoint(old.inputs):
            fresh.add(old)
        if isinstance(op, Dropout) and old.inputs[1] in fresh and op.drops and op.ratio < 1:
            return UnseededDropout(op.ratio, op.mask_shape, True, op.with_mask)(*inputs)
        return old.with_inputs(inputs)

    return rebuild(graph, visit)


@writes(UnseededDropout)
def dropout(g: Builder, value: Any, x: str, key: str) -> list[str]:
    op, type = value.op, value.inputs[0].type
    own: list[str] = []

    def draw() -> str:
        is_plain = same(op.mask_shape, type.shape) and type.dtype in (F32, F64)
        source = x if is_plain else g.node("Expand", g.constant(1, F32), g.extents(op.mask_shape))
        settings = g.constant(op.ratio, F32), g.constant(True, BOOL)
        results = g.several("Dropout", [source, *settings], 2)
        own.extend(results * is_plain)
        return results[1]

    mask, wide = g.once((key, op.ratio, repr(op.mask_shape)), draw), g.carrier("Mul", type.dtype)
    if own:
        return own
    scaled = g.node("Mul", g.cast(x, type.dtype, wide), g.constant(1 / (1 - op.ratio), wide))
    return [g.cast(g.node("Where", mask, scaled, g.constant(0, wide)), wide, type.dtype), mask]

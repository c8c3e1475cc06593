"""Finds norms, activations and attention in the pieces that exporters break them into.

Each of these ops has a gradient that is cheaper, and keeps less, than that of its pieces.
"""

import math
from collections.abc import Iterator

from onnxgrad.dtypes import F32, F64
from onnxgrad.ir import Graph, Result, Rule, Value, rewrite, rule, same
from onnxgrad.ops import (
    Add,
    Attention,
    Broadcast,
    Div,
    Dot,
    Dropout,
    Erf,
    Gelu,
    Mul,
    Sigmoid,
    Silu,
    Softmax,
    Sqrt,
    Standardize,
    Sub,
    Sum,
    TanhGelu,
    Tensor,
    Where,
    count,
    zeros_like,
)
from onnxgrad.ops.logic import Equal, Not
from onnxgrad.ops.transcendental import Tanh
from onnxgrad.ops.views import permuted
from onnxgrad.passes.patterns import is_number, number_of


def _either_order(value: Value, op: type) -> Iterator[tuple[Value, Value]]:
    if isinstance(value.op, op):
        a, b = value.inputs
        yield from ((a, b), (b, a))


def _mean_of(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    match value:
        case Value(Div(), [Value(Sum(axes), [x]), divisor]):
            return (x, axes) if same(number_of(divisor), count(Tensor(x), axes)) else None
    return None


def _divisions(value: Value) -> Iterator[tuple[Value, Value]]:
    """The ways to read `value` as x / broadcast(d)."""
    match value:
        case Value(Div(), [x, Value(Broadcast(), [divisor])]):
            yield x, divisor
    for x, factor in _either_order(value, Mul):
        match factor:
            case Value(Broadcast(), [Value(Div(), [one, divisor])]) if is_number(one, 1):
                yield x, divisor


@rule(Div | Mul)
def recognise_norm(value: Value) -> Value | None:
    """d / sqrt(mean(d * d) + epsilon): LayerNorm if d is x - mean(x), else RMSNorm."""
    if value.type.dtype not in (F32, F64):
        return None
    for deviation, root in _divisions(value):
        for variance, addend in _either_order(root.inputs[0], Add) if root.op == Sqrt() else ():
            epsilon = number_of(addend)
            match _mean_of(variance):
                case Value(Mul(), [a, b]), axes if a is b is deviation and isinstance(
                    epsilon, float
                ):
                    match deviation:
                        case Value(Sub(), [x, Value(Broadcast(), [m])]) if _mean_of(m) == (x, axes):
                            return Standardize(axes, epsilon)(x)
                    return Standardize(axes, epsilon, centered=False)(deviation)
    return None


def _product(value: Value, depth: int = 3, atom: Value | None = None) -> tuple[float, list[Value]]:
    """`value` as a number times other factors."""
    if isinstance(number := number_of(value), float):
        return number, []
    if depth and value is not atom:
        match value:
            case Value(Mul(), [a, b]):
                (p, left), (q, right) = _product(a, depth - 1, atom), _product(b, depth - 1, atom)
                return p * q, left + right
            case Value(Div(), [a, b]) if isinstance(number := number_of(b), float) and number:
                p, factors = _product(a, depth - 1, atom)
                return p / number, factors
    return 1.0, [value]


def _is_multiple(value: Value, number: float, factors: list[Value]) -> bool:
    """Constants in a file are rounded to its float type, so they match to that precision."""
    found, others = _product(value, atom=factors[0])
    tolerance = 1e-15 if value.type.dtype == F64 else 1e-6
    return math.isclose(found, number, rel_tol=tolerance) and others == factors


def _gelu_of(gate: Value, x: Value) -> Gelu | TanhGelu | None:
    """The GELU whose gate, 1 + erf(...) or 1 + tanh(...), this is."""
    for curve, one in _either_order(gate, Add):
        match curve:
            case Value(Erf(), [u]) if is_number(one, 1) and _is_multiple(u, math.sqrt(0.5), [x]):
                return Gelu()
            case Value(Tanh(), [u]) if is_number(one, 1) and len(sums := _product(u)[1]) == 1:
                cubics = [b for a, b in _either_order(sums[0], Add) if a is x]
                if _is_multiple(u, TanhGelu.SCALE, sums) and any(
                    _is_multiple(cubic, TanhGelu.CUBIC, [x] * 3) for cubic in cubics
                ):
                    return TanhGelu()
    return None


@rule(Mul)
def recognise_gelu(value: Value) -> Value | None:
    """0.5 * x * gate(x), with the three factors in any order."""
    if value.type.dtype not in (F32, F64):
        return None
    for pair, third in _either_order(value, Mul):
        for first, second in _either_order(pair, Mul):
            for half, x, gate in (
                (first, second, third),
                (first, third, second),
                (third, first, second),
            ):
                if is_number(half, 0.5) and (gelu := _gelu_of(gate, x)):
                    return gelu(x)
    return None


@rule(Mul)
def recognise_silu(value: Value) -> Value | None:
    for x, gate in _either_order(value, Mul):
        if isinstance(gate.op, Sigmoid) and gate.inputs[0] is x and x.type.dtype in (F32, F64):
            return Silu()(x)
    return None


def _without_dropout(value: Value) -> tuple[Value, Dropout | None, list[Value]]:
    """What goes into the dropout that made `value`, if one did; that dropout, and its key."""
    match value:
        case Value(Result(0), [Value(Dropout(with_mask=False) as dropout, [x, key])]):
            return x, dropout, [key]
    return value, None, []


def _without_nan_guard(value: Value) -> Value:
    """x, of where(isnan(x), 0, x)."""
    match value:
        case Value(Where(), [Value(Not(), [Value(Equal(), [a, b])]), zero, x]) if a is b is x:
            return x if is_number(zero, 0) else value
    return value


def _scaled_product(value: Value) -> tuple[float, Value] | None:
    match _product(value):
        case scale, [Value(Dot()) as product]:
            return scale, product
    return None


def _unscaled(value: Value) -> tuple[float, Value]:
    scale, factors = _product(value, depth=1)
    return (scale, factors[0]) if len(factors) == 1 and value.type.dtype == F32 else (1.0, value)


def _maskings(logits: Value) -> Iterator[tuple[Value, Value, float | None]]:
    """The ways to read `logits` as scores, a mask, and what a boolean mask fills in."""
    yield from ((scores, bias, None) for scores, bias in _either_order(logits, Add))
    match logits:
        case Value(Where(), [keep, scores, fill]) if isinstance(number := number_of(fill), float):
            yield scores, keep, number
        case Value(Where(), [hide, fill, scores]) if isinstance(number := number_of(fill), float):
            yield scores, (~Tensor(hide)).value, number
    yield logits, zeros_like(Tensor(logits)).value, None


@rule(Dot)
def recognise_attention(value: Value) -> Value | None:
    """dropout(softmax(mask(q k * scale))) v, with the scale, the mask and the dropout optional."""
    mix, (weights, dropout, keys) = value.op, _without_dropout(value.inputs[0])
    softmax = _without_nan_guard(weights)
    assert isinstance(mix, Dot)
    if not isinstance(softmax.op, Softmax) or permuted(mix.left, softmax.op.axes) != mix.summed:
        return None
    for scores, mask, fill in _maskings(softmax.inputs[0]):
        if scaled := _scaled_product(scores):
            scale, product = scaled
            assert isinstance(product.op, Dot)
            (a, q), (b, k) = map(_unscaled, product.inputs)
            attention = Attention(
                product.op, scale * a * b, fill, softmax.op, softmax is not weights, dropout, mix
            )
            return attention(q, k, value.inputs[1], mask, *keys)
    return None


RULES: list[Rule] = [recognise_norm, recognise_gelu, recognise_silu, recognise_attention]


def recognise(graph: Graph) -> Graph:
    return rewrite(graph, RULES)

"""Identities, constant folding and the merging of views.

The rewrite driver adds common subexpressions and dead code. Two random draws are never common:
their keys differ.
"""

import itertools
import math
from collections import defaultdict

from onnxgrad import ops
from onnxgrad.dtypes import ALL, F32, F64, HALVES
from onnxgrad.ir import (
    Dim,
    Extent,
    Graph,
    MultiOp,
    Result,
    Rule,
    Shape,
    Value,
    interpret,
    map_body,
    rebuild,
    rewrite,
    rule,
    same,
)
from onnxgrad.ops import (
    Add,
    Broadcast,
    Cast,
    Constant,
    Div,
    Elementwise,
    Iota,
    Keep,
    Literal,
    Mul,
    Neg,
    Pow,
    Reshape,
    Slice,
    Sub,
    Tensor,
    Transpose,
    View,
    Watch,
    Where,
)
from onnxgrad.ops.collectives import Collective
from onnxgrad.ops.views import inverse, permuted
from onnxgrad.passes.patterns import is_number, is_unit, number_of, scalar_of, significant, tensors

#: Larger results are cheaper to compute in a kernel than to fold and keep.
FOLDING_LIMIT = 1 << 16


def remove_identity(value: Value) -> Value | list[Value] | None:
    """Each op knows when it does nothing."""
    if value.inputs and value.op.is_identity(*[x.type for x in value.inputs]):
        return [value.inputs[0]] if isinstance(value.op, MultiOp) else value.inputs[0]
    return None


def _is_constant(value: Value) -> bool:
    while not any(isinstance(extent, Dim) for extent in value.type.shape):
        match value.op:
            case Literal(number):
                return not isinstance(number, Dim)
            case Slice(_, starts) if any(isinstance(start, Dim) for start in starts):
                return False
            case Watch():
                return False
            case View():
                value = value.inputs[0]
            case op:
                return isinstance(op, Constant | Iota)
    return False


def fold_constants(value: Value) -> Value | None:
    op = value.op
    if isinstance(op, Constant) and op.array.size == 1 and op.array.dtype in ALL:
        return ops.literal(op.array.item(), op.array.dtype).reshape(op.array.shape).value
    if not value.inputs or isinstance(op, (View, MultiOp, Result, Keep, Collective)):
        return None
    if not all(map(_is_constant, value.inputs)) or op.bind({}) is not op:
        return None
    if isinstance(size := value.type.size, Dim) or size > FOLDING_LIMIT:
        return None
    return ops.constant(interpret(Graph([], [value]), [])[0].copy()).value


def reshaped_source(broadcast: Value, shape: Shape) -> Shape | None:
    """The shape that a broadcast's source takes if the broadcast is reshaped to `shape`.

    None if an axis of `shape` would mix repeated elements with distinct ones.
    """
    pairs = zip(broadcast.inputs[0].type.shape, broadcast.type.shape, strict=True)
    axes = [(is_unit(source), extent) for source, extent in pairs if not is_unit(extent)]
    narrow: list[Extent] = []
    for repeated, run in itertools.groupby(axes, key=lambda axis: axis[0]):
        wanted, start = math.prod(extent for _, extent in run), len(narrow)
        while not same(math.prod(shape[start : len(narrow)]), wanted):
            if len(narrow) == len(shape):
                return None
            narrow.append(1 if repeated else shape[len(narrow)])
    rest = shape[len(narrow) :]
    return None if significant(rest) else (*narrow, *rest)


@rule(View)
def merge_views(value: Value) -> Value | None:
    """Views settle as a broadcast of a transpose of a slice, so that like ones meet and merge."""
    match value:
        case Value(Reshape() | Broadcast() as op, [Value(inner, [x])]) if type(inner) is type(op):
            return op(x)
        case Value(Transpose(outer), [Value(Transpose(inner), [x])]):
            return Transpose(permuted(inner, outer))(x)
        case Value(Slice(shape, starts, steps), [Value(Slice(_, bases, strides), [x])]):
            firsts = tuple(b + n * step for b, n, step in zip(bases, starts, strides, strict=True))
            return Slice(shape, firsts, tuple(map(math.prod, zip(steps, strides, strict=True))))(x)
        case Value(Transpose(perm), [Value(Broadcast(), [x])]):
            return Broadcast(value.type.shape)(Transpose(perm)(x))
        case Value(Slice(shape, starts, steps), [Value(Transpose(perm), [x])]):
            back = inverse(perm)
            return Transpose(perm)(Slice(*[permuted(p, back) for p in (shape, starts, steps)])(x))
        case Value(Reshape() | Slice(), [Value(Broadcast()) as x]) if scalar := scalar_of(x):
            return ops.broadcast_to(Tensor(scalar).reshape(()), value.type.shape).value
        case Value(Reshape(shape), [Value(Broadcast(), [x]) as wide]):
            narrow = reshaped_source(wide, shape)
            return None if narrow is None else Broadcast(shape)(Reshape(narrow)(x))
        case Value(Transpose(perm), [x]):
            moved = [axis for axis in perm if not is_unit(x.type.shape[axis])]
            return Reshape(value.type.shape)(x) if moved == sorted(moved) else None
    return None


@rule(Elementwise)
def compute_before_broadcast(value: Value) -> Value | None:
    """f(broadcast(a), broadcast(b)) == broadcast(f(a, b)), which is less work."""
    if isinstance(value.op, Keep) or not value.type.shape:
        return None
    shape = value.type.shape
    if all(scalars := [scalar_of(x) for x in value.inputs]):
        result = value.op(*[Reshape(())(scalar) for scalar in scalars if scalar])
        return ops.broadcast_to(Tensor(result), shape).value
    if not all(isinstance(x.op, Broadcast) for x in value.inputs):
        return None
    sources = [x.inputs[0] for x in value.inputs]
    needed = [not all(is_unit(x.type.shape[axis]) for x in sources) for axis in range(len(shape))]
    small = tuple(extent if need else 1 for extent, need in zip(shape, needed, strict=True))
    if same(small, shape):
        return None
    return Broadcast(shape)(value.op(*map(Broadcast(small), sources)))


@rule(Add | Sub | Mul | Div | Neg | Where | Cast | Pow)
def simplify_arithmetic(value: Value) -> Value | None:
    """Only what holds for infinities and NaN too: x * 0 stays."""
    match value:
        case Value(Mul() | Div(), [x, one]) if is_number(one, 1):
            return x
        case Value(Mul(), [one, x]) if is_number(one, 1):
            return x
        case Value(Add() | Sub(), [x, zero]) if is_number(zero, 0):
            return x
        case Value(Add(), [zero, x]) if is_number(zero, 0):
            return x
        case Value(Neg(), [Value(Neg(), [x])]):
            return x
        case Value(Where(), [condition, a, b]) if (known := number_of(condition)) is not None:
            return a if known else b
        case Value(Cast(dtype), [Value(Cast(wide), [x])]) if (
            x.type.dtype == dtype and dtype in HALVES | {F32} and wide in (F32, F64)
        ):
            return x
        case Value(Pow(), [_, power]) if isinstance(exponent := number_of(power), float):
            result = ops.power(tensors(value)[0], exponent).value
            return None if isinstance(result.op, Pow) else result
    return None


RULES: list[Rule] = [
    remove_identity,
    merge_views,
    compute_before_broadcast,
    fold_constants,
    simplify_arithmetic,
]


def drop_unused_results(graph: Graph) -> Graph:
    used: dict[Value, set[int]] = defaultdict(set)
    for value in graph.nodes:
        if isinstance(value.op, Result):
            used[value.inputs[0]].add(value.op.index)
    if not used:
        return graph

    def visit(old: Value, inputs: list[Value]) -> Value:
        if not isinstance(old.op, MultiOp):
            return old.with_inputs(inputs)
        return map_body(old.op.keeping(frozenset(used[old])), drop_unused_results)(*inputs)

    return rebuild(graph, visit)


def simplify(graph: Graph) -> Graph:
    return rewrite(drop_unused_results(graph), RULES)

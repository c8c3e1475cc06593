"""Chooses layouts. Every buffer is row-major, so a layout is a matter of where transposes sit.

They sink toward the outputs, where they cancel or end as a view that costs nothing. That is how a
convolutional network comes to be channels-last throughout, and how attention's heads are split and
merged with no copy.
"""

import math
from collections import Counter
from itertools import pairwise

from onnxgrad.ir import Graph, Rule, Value, hint, map_body, rebuild, rewrite, rule, same
from onnxgrad.ops import (
    Broadcast,
    Concat,
    Contiguous,
    Dot,
    Elementwise,
    Fold,
    Iota,
    Keep,
    Pad,
    Reduce,
    Reshape,
    Slice,
    Transpose,
    View,
    Windows,
)
from onnxgrad.ops.views import inverse, permuted
from onnxgrad.passes import simplify
from onnxgrad.passes.patterns import is_unit, scalar_of, significant, source_of

#: A product wastes most of its lanes on a last axis that is shorter than this.
_NARROW = 8


def _is_plain_mask(value: Value) -> bool:
    match value:
        case Value(Keep(), [key, Value(Reshape(), [Value(Iota())]) | Value(Iota()), _]):
            return scalar_of(key) is not None
    return False


@rule(View)
def draw_masks_in_place(value: Value) -> Value | None:
    """A view of a mask is the mask of the viewed indices, so no mask has to be stored."""
    match value:
        case Value(Transpose() | Broadcast() | Slice() as view, [Value(Keep(), operands)]):
            return Keep()(*map(view, operands))
        case Value(Reshape() as view, [mask]) if _is_plain_mask(mask):
            return Keep()(*map(view, mask.inputs))
    return None


def _seniority(value: Value) -> tuple[bool, int]:
    """Settles ties between layouts, the same way however the operands are turned."""
    source = source_of(value)
    return not source.inputs, source.serial


@rule(Elementwise | Reduce | Pad | Concat)
def sink_transposes(value: Value) -> Value | None:
    """f(transpose(x)) == transpose(f(x)): f is computed in the layout that most operands have."""
    op = value.op
    if isinstance(op, Keep) or not any(isinstance(x.op, Transpose) for x in value.inputs):
        return None
    stored = sorted(
        (x for x in value.inputs if not isinstance(x.op, Broadcast | Keep)), key=_seniority
    )
    [(transpose, _)] = Counter(
        x.op if isinstance(x.op, Transpose) else None for x in stored
    ).most_common(1)
    if transpose is None:
        return None
    perm, back = transpose.perm, inverse(transpose.perm)
    match op:
        case Reduce(axes):
            op = type(op)(tuple(sorted(permuted(perm, axes))))
        case Pad(shape, starts, steps, fill):
            padded = [not same(a, b) for a, b in zip(shape, stored[0].type.shape, strict=True)]
            if padded[back[-1]] and not padded[-1]:
                return None  # Turning the data while it is copied anyway keeps its rows whole.
            op = Pad(permuted(shape, back), permuted(starts, back), permuted(steps, back), fill)
        case Concat(axis):
            op = Concat(perm[axis])
    return transpose(op(*map(Transpose(back), value.inputs)))


def _spread(perm: tuple[int, ...], first: int, count: int) -> tuple[int, ...] | None:
    """`perm`, when each of the result's `count` axes from `first` on becomes two.

    None unless those are neighbours, in order, in the source too.
    """
    start = perm[first]
    if perm[first : first + count] != tuple(range(start, start + count)):
        return None
    before, after = (
        [x + count * (x > start) for x in part] for part in (perm[:first], perm[first + count :])
    )
    return (*before, *range(start, start + 2 * count), *after)


@rule(Windows | Fold)
def sink_transposes_past_windows(value: Value) -> Value | None:
    match value:
        case Value(Windows(first, windows), [Value(Transpose(perm), [x])]):
            if wide := _spread(perm, first, len(windows)):
                return Transpose(wide)(Windows(perm[first], windows)(x))
        case Value(Fold(Windows(first, windows), shape), [Value(Transpose(wide), [x])]):
            kept = [*wide[: first + len(windows)], *wide[first + 2 * len(windows) :]]
            perm = tuple(map(sorted(kept).index, kept))
            if _spread(perm, first, len(windows)) == wide:
                fold = Fold(Windows(perm[first], windows), permuted(shape, inverse(perm)))
                return Transpose(perm)(fold(x))
    return None


@rule(Reshape)
def sink_transposes_past_reshapes(value: Value) -> Value | None:
    """reshape(transpose(x)) == transpose(reshape(x)), if it merges only neighbours in x."""
    match value:
        case Value(Reshape(shape), [Value(Transpose(perm), [x])]):
            order = [axis for axis in perm if not is_unit(x.type.shape[axis])]
            ranks, extents = list(map(sorted(order).index, order)), permuted(x.type.shape, order)
            # Each run of neighbours becomes a run of the new axes, which sorts by its first rank.
            cuts = [n for n in range(len(ranks)) if n == 0 or ranks[n] != ranks[n - 1] + 1]
            places: list[int] = []
            for start, end in pairwise([*cuts, len(ranks)]):
                made = len(places)
                while not same(math.prod(shape[made : len(places)]), math.prod(extents[start:end])):
                    if len(places) == len(shape):
                        return None
                    places.append(ranks[start])
            if len(cuts) < 2 or significant(shape[len(places) :]):
                return None
            places += places[-1:] * (len(shape) - len(places))
            back = sorted(range(len(shape)), key=places.__getitem__)
            return Transpose(inverse(back))(Reshape(permuted(shape, back))(x))
    return None


@rule(Elementwise)
def sink_reshapes(value: Value) -> Value | None:
    """f(reshape(x)) == reshape(f(x)), which lets f fuse with what made x."""
    if isinstance(value.op, Keep):
        return None
    stored = [x for x in value.inputs if not isinstance(x.op, Broadcast) and not _is_plain_mask(x)]
    if not stored or not all(isinstance(x.op, Reshape) for x in stored):
        return None
    shape = stored[0].inputs[0].type.shape
    if not all(same(x.inputs[0].type.shape, shape) for x in stored):
        return None
    if any(
        isinstance(x.op, Broadcast) and simplify.reshaped_source(x, shape) is None
        for x in value.inputs
    ):
        return None
    if not significant(shape):
        return None  # Simplification takes scalars the other way.
    return Reshape(value.type.shape)(value.op(*map(Reshape(shape), value.inputs)))


@rule(Dot)
def absorb_operand_transposes(value: Value) -> Value | None:
    match value:
        case Value(Dot(left, right, out), [Value(Transpose(perm), [a]), b]):
            return Dot.labelled(permuted(left, inverse(perm)), right, out)(a, b)
        case Value(Dot(left, right, out), [a, Value(Transpose(perm), [b])]):
            return Dot.labelled(left, permuted(right, inverse(perm)), out)(a, b)
    return None


def innermost(labels: tuple[int, ...], value: Value) -> int | None:
    """The label of the last axis whose extent is not 1."""
    pairs = zip(reversed(labels), reversed(value.type.shape), strict=True)
    return next((label for label, extent in pairs if not is_unit(extent)), None)


def _width(value: Value) -> int:
    return hint((1, *significant(value.type.shape))[-1])


def _suits(product: Value, transposed: Value, perm: tuple[int, ...]) -> bool:
    """Whether the product could write the transposed layout at full speed."""
    assert isinstance(product.op, Dot)
    left, right, out = product.op.left, product.op.right, product.op.out
    last = innermost(permuted(out, perm), transposed)
    natural = map(innermost, (out, left, right), (product, *product.inputs))
    is_wide = _width(transposed) >= min(_width(product), _NARROW)
    return is_wide and last in natural and (last in left) != (last in right)


def _absorb_result_transposes(graph: Graph) -> Graph:
    """A product writes the layout that its first transpose wants. Other users see a view."""
    wanted: dict[Value, tuple[int, ...]] = {}
    for value in graph.nodes:
        match value:
            case Value(Transpose(perm), [Value(Dot()) as product]) if _suits(product, value, perm):
                wanted.setdefault(product, perm)

    def visit(old: Value, inputs: list[Value]) -> Value:
        if isinstance(dot := old.op, Dot) and (perm := wanted.get(old)):
            turned = Dot.labelled(dot.left, dot.right, permuted(dot.out, perm))
            return Transpose(inverse(perm))(turned(*inputs))
        return Value(map_body(old.op, _absorb_result_transposes), tuple(inputs), old.type)

    return rebuild(graph, visit)


def _keep_only_padded(graph: Graph) -> Graph:
    """Once a value has been padded, later users read it there, so that it is stored only once."""
    inside: dict[Value, Value] = {}

    def visit(old: Value, inputs: list[Value]) -> Value:
        new = old.with_inputs([inside.get(x, x) for x in inputs])
        if isinstance(old.op, Pad) and isinstance(inputs[0].op, Elementwise):
            inside.setdefault(inputs[0], old.op.region(inputs[0].type.shape)(new))
        return new

    return rebuild(graph, visit)


def _pin_shared_reductions(graph: Graph) -> Graph:
    """A pooled image that is stored anyway is used without its windows' axes, like any other.

    Otherwise some of its users would keep those axes, and could not fuse with the rest.
    """

    def visit(old: Value, inputs: list[Value]) -> Value:
        new = old.with_inputs(inputs)
        match old:
            case Value(Reshape(), [Value(Reduce((_, _, *_)))]) if graph.uses[old] > 1:
                return Contiguous()(new) if len(significant(old.type.shape)) > 2 else new
        return new

    return rebuild(graph, visit)


RULES: list[Rule] = [
    *simplify.RULES,
    draw_masks_in_place,
    sink_transposes,
    sink_transposes_past_windows,
    sink_transposes_past_reshapes,
    sink_reshapes,
    absorb_operand_transposes,
]


def choose_layouts(graph: Graph) -> Graph:
    graph = rewrite(
        graph, [simplify.remove_identity, simplify.merge_views, absorb_operand_transposes]
    )
    graph = _absorb_result_transposes(graph)
    if any(isinstance(value.op, Windows) for value in graph.nodes):
        graph = _pin_shared_reductions(rewrite(graph, [x for x in RULES if x is not sink_reshapes]))
    return _keep_only_padded(rewrite(graph, RULES))

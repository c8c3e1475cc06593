"""Rewrites the products that the matrix kernel cannot take, or would be slow at."""

from onnxgrad import ops
from onnxgrad.dtypes import FLOATS
from onnxgrad.ir import Value, rule
from onnxgrad.ops import Dot, Tensor
from onnxgrad.passes.layout import innermost
from onnxgrad.passes.patterns import is_unit, tensors


@rule(Dot)
def legalise_products(value: Value) -> Value | None:
    """The matrix kernel wants floats, a sum, and a last axis that only one operand has."""
    dot = value.op
    assert isinstance(dot, Dot)
    a, b = value.inputs
    extents = dot.extents(a.type.shape, b.type.shape)
    real = {label for label, extent in extents.items() if not is_unit(extent)}
    free = [x for x in dot.out if x in real and (x in dot.left) != (x in dot.right)]
    if value.type.dtype not in FLOATS or not free or real.isdisjoint(dot.summed):
        return _multiply_and_sum(value, dot).value
    if innermost(dot.out, value) in free:
        return None
    if set(free).isdisjoint(dot.left) or set(free).isdisjoint(dot.right):
        return _multiply_and_sum(value, dot).value  # Depthwise convolution, for one.
    order = [label for label in dot.out if label not in free] + free
    product = Tensor(Dot.labelled(dot.left, dot.right, order)(a, b))
    return product.transpose([order.index(label) for label in dot.out]).value


def _multiply_and_sum(value: Value, dot: Dot) -> Tensor:
    a, b = value.inputs
    order = [*dot.out, *dot.summed]
    last = innermost(dot.out, value)
    if last in (innermost(dot.left, a), innermost(dot.right, b)) and last is not None:
        place = order.index(last)
        order = [*dot.out[:place], *dot.summed, *dot.out[place:]]

    def spread(x: Tensor, labels: tuple[int, ...]) -> Tensor:
        ordered = x.transpose([labels.index(label) for label in order if label in labels])
        return ops.expand_dims(ordered, [i for i, label in enumerate(order) if label not in labels])

    left, right = map(spread, tensors(value), (dot.left, dot.right))
    return (left * right).sum([order.index(label) for label in dot.summed]).astype(left.dtype)

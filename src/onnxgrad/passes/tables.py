"""The gradient of an embedding table, without the table of zeros that it mostly is."""

from onnxgrad import ops
from onnxgrad.ir import Value, hint, rule
from onnxgrad.ops import Broadcast, Contiguous, Gather, Scatter, Sum, Tensor
from onnxgrad.ops.reductions import Least
from onnxgrad.passes.patterns import is_unit, source_of

#: A table is sparse if it has this many rows for each one that is added to it.
SPARSE = 3
SMALL_TABLE = 1 << 16


def is_spread(value: Value) -> bool:
    """Whether it gathers whole rows of something much smaller, which stays in the cache."""
    match value:
        case Value(Gather(0), [rows, Value(Broadcast())]):
            return SPARSE * hint(source_of(rows).type.size) <= hint(value.type.size)
    return False


@rule(Scatter)
def compact_tables(value: Value) -> Value | None:
    """Add up the rows where each index first occurs, and let the table's users gather them."""
    match value:
        case Value(Scatter(0, extent, reduction), [rows, Value(Broadcast(), [column])]):
            count, *width = rows.type.shape
            is_sparse = SPARSE * (hint(count) + 1) <= hint(extent)
            if reduction is not Sum or not is_sparse or hint(value.type.size) < SMALL_TABLE:
                return None
            if is_unit(count) or not all(map(is_unit, column.type.shape[1:])):
                return None
            indices = ops.broadcast_to(Tensor(column), (count, *column.type.shape[1:]))
            firsts = Scatter(0, extent, Least).apply(ops.positions(indices.shape, 0), indices)
            slots = ops.broadcast_to(Gather(0).apply(firsts, indices), rows.type.shape)
            compact = Scatter(0, count + 1).apply(Tensor(rows), slots)  # The last row stays zero.
            places = ops.broadcast_to(ops.minimum(firsts, count), (extent, *width))
            return Gather(0).apply(compact, places).value
    return None


@rule(Contiguous)
def leave_tables_spread(value: Value) -> Value | None:
    return value.inputs[0] if is_spread(value.inputs[0]) else None

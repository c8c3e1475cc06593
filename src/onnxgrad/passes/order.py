"""Moves the kernels that finish with a value up to where that value is still in the cache."""

from onnxgrad.ir import Graph, Result, Value, map_body
from onnxgrad.ops import View
from onnxgrad.passes.fuse import Fused
from onnxgrad.passes.patterns import significant


def _is_eager(value: Value) -> bool:
    """Whether running it early can only free memory: a gradient's norm, or its change of layout."""
    op = value.op
    if isinstance(op, Fused):
        return bool(op.axes) and not any(significant(y.type.shape) for y in op.body.outputs)
    return isinstance(op, Result | View)


def reorder(graph: Graph) -> Graph:
    places = dict.fromkeys(graph.inputs, (-1, 0))
    for place, value in enumerate(graph.nodes):
        latest = max((places[x][0] for x in value.inputs), default=-1)
        places[value] = (latest if not value.inputs or _is_eager(value) else place, place)
    new = {x: x for x in graph.inputs}
    for value in sorted(graph.nodes, key=places.__getitem__):
        op = value.op if isinstance(value.op, Fused) else map_body(value.op, reorder)
        new[value] = Value(op, tuple([new[x] for x in value.inputs]), value.type, value.origin)
    return Graph(graph.inputs, [new[y] for y in graph.outputs])

"""Moves kernels to where they hold the least memory.

What finishes with a value runs early, while the value is in the cache. A product that is much
larger than its factors, such as a late layer's weight gradient, waits until it is needed. But where
gradients go to other ranks, none waits, and each is sent as soon as it is made.
"""

from onnxgrad.ir import Graph, Result, Value, hint, map_body
from onnxgrad.ops import Concat, Contraction, View
from onnxgrad.ops.collectives import Start
from onnxgrad.passes.fuse import Fused
from onnxgrad.passes.patterns import significant, source_of


def _is_eager(value: Value) -> bool:
    """Whether running it early can only free memory: a gradient's norm, or its change of layout."""
    op = value.op
    if isinstance(op, Fused):
        return bool(op.axes) and not any(significant(y.type.shape) for y in op.body.outputs)
    return isinstance(op, Result | View) or not value.inputs


def _swells(value: Value) -> bool:
    if not isinstance(value.op, Fused) or not isinstance(value.op.body.outputs[0].op, Contraction):
        return False
    read = sum(hint(source_of(x).type.size) for x in value.inputs)
    return hint(value.op.body.outputs[0].type.size) > read


def reorder(graph: Graph) -> Graph:
    starts = {x for x in graph.nodes if isinstance(x.op, Start)}
    buckets = {x.inputs[0] for x in starts if isinstance(x.inputs[0].op, Concat)}
    eager = {*filter(_is_eager, graph.nodes), *starts, *buckets}
    due: dict[Value, float] = {}
    places: dict[Value, float] = dict.fromkeys(graph.inputs, -1)
    for place, value in reversed(list(enumerate(graph.nodes))):
        waits = value in eager or (not starts and _swells(value))
        places[value] = due.get(value, place + 0.5) - 0.5 if waits else place
        for operand in value.inputs:
            needed = due.get(value, place + 0.5) if waits else place
            due[operand] = min(due.get(operand, needed), needed)
    for value in filter(eager.__contains__, graph.nodes):
        places[value] = max((places[x] for x in value.inputs), default=-1)
    new = {x: x for x in graph.inputs}
    for value in sorted(graph.nodes, key=places.__getitem__):  # Stable, so operands stay first.
        op = value.op if isinstance(value.op, Fused) else map_body(value.op, reorder)
        new[value] = Value(op, tuple([new[x] for x in value.inputs]), value.type, value.origin)
    return Graph(graph.inputs, [new[y] for y in graph.outputs])

"""Checks that a graph is well formed. A failure is a bug in whatever made the graph."""

from onnxgrad.errors import Error
from onnxgrad.ir.graph import Graph, Input
from onnxgrad.ir.value import MultiOp, Result, Value


def verify(graph: Graph) -> None:
    defined = set(graph.inputs)
    if len(defined) != len(graph.inputs) or not all(isinstance(x.op, Input) for x in defined):
        raise AssertionError("a graph's inputs must be distinct Input values")
    for value in graph.nodes:
        if problem := _problem(value, defined):
            raise AssertionError(f"{value} {problem}")
        defined.add(value)
        if isinstance(body := getattr(value.op, "body", None), Graph):
            verify(body)
    if any(isinstance(x.op, MultiOp) for x in graph.outputs):
        raise AssertionError("a graph's outputs must be tensors")


def _problem(value: Value, defined: set[Value]) -> str | None:
    if isinstance(value.op, Input):
        return "is an input of another graph"
    if not defined.issuperset(value.inputs):
        return "comes before one of its operands"
    if any(isinstance(x.op, MultiOp) != isinstance(value.op, Result) for x in value.inputs):
        return "mixes up a tensor and a node with several results"
    try:
        inferred = value.op.infer(*[x.type for x in value.inputs])
        if isinstance(value.op, Result):
            (node,) = value.inputs
            assert isinstance(node.op, MultiOp)
            inferred = node.op.infer_results(*[x.type for x in node.inputs])[value.op.index]
    except Error as error:
        return f"is ill-typed: {error}"
    return None if inferred == value.type else f"should have the type {inferred!r}"

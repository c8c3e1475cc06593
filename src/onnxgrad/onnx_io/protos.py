"""Walks over a `ModelProto`, which reading and writing must do in the same order."""

from collections.abc import Iterator

from onnx import FunctionProto, GraphProto, ModelProto, TensorProto


def bodies(model: ModelProto) -> Iterator[GraphProto | FunctionProto]:
    """The main graph, the local functions, and every subgraph of them."""
    pending: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    while pending:
        yield (body := pending.pop())
        for node in body.node:
            for attribute in node.attribute:
                pending += [attribute.g] if attribute.HasField("g") else attribute.graphs


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every initializer and tensor attribute."""
    for body in bodies(model):
        found = list(body.initializer) if isinstance(body, GraphProto) else []
        found += [x.t for node in body.node for x in node.attribute if x.HasField("t")]
        yield from found


def clear_contents(tensor: TensorProto) -> None:
    for kind in ("raw", "float", "int32", "int64", "double", "uint64", "string", "external"):
        tensor.ClearField(f"{kind}_data")
    tensor.ClearField("data_location")

"""Decides which of a file's tensors are weights. A file does not say."""

from __future__ import annotations

import re
from collections import defaultdict

import numpy as np

from onnxgrad.dtypes import FLOATS, widened
from onnxgrad.onnx_io.network import Network, Node, Statistic, Stored, every_node
from onnxgrad.ops import Parameter

_PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose"}
#: The names that exporters make up for the numbers in a model's source.
_GENERATED = re.compile(r"val_\d+$|onnx::|/|_?const|scalar_tensor|.*Constant", re.IGNORECASE)
#: No trained weight comes near what attention masks are filled with.
_MASK_FILL = -1e4
_STATISTICS = (3, 4)

Use = tuple[Node, int]


def find_weights(network: Network) -> None:
    """Turn weights into `Parameter`s and running statistics into `Statistic`s."""
    trained = set(network.outputs)
    nodes = list(every_node(network.nodes))
    for node in reversed(nodes):
        if not trained.isdisjoint(node.outputs):
            trained.update(name for graph in node.subgraphs for name in graph.outputs)
            trained.update(
                x for place, x in enumerate(node.inputs) if place not in node.definition.fixed
            )
    makers = {name: node.op_type for node in nodes for name in node.outputs}
    sources = dict(network.constants)
    uses: dict[Stored, list[Use]] = {tensor: [] for tensor in sources.values()}
    names: dict[Stored, list[str]] = defaultdict(list)
    for name, tensor in sources.items():
        names[tensor].append(name)
    for node in nodes:
        for place, name in enumerate(node.inputs):
            if name in sources and node.op_type == "Identity":
                sources.update(dict.fromkeys(node.outputs, sources[name]))
            elif name in sources:
                uses[sources[name]].append((node, place))
    for tensor in (tensor for tensor in uses if tensor.dtype in FLOATS):
        reached = not trained.isdisjoint(names[tensor])
        reason = _why_frozen(tensor, uses[tensor], reached, makers)
        master = tensor.array.astype(widened(tensor.dtype), copy=False)
        if reason is None:
            tensor.contents = network.parameters[tensor.name] = Parameter(master, tensor.name)
            continue
        network.frozen[tensor.name] = reason
        if len(uses[tensor]) == 1 and _is_statistic(uses[tensor][0]):
            tensor.contents = Statistic(master, tensor.name)


def _is_statistic(use: Use) -> bool:
    return use[0].op_type == "BatchNormalization" and use[1] in _STATISTICS


def _why_frozen(
    tensor: Stored, uses: list[Use], reached: bool, makers: dict[str, str]
) -> str | None:
    array = tensor.array
    if uses and all(map(_is_statistic, uses)):
        return "a running statistic"
    if not reached:
        return "a setting: no gradient reaches it"
    if array.ndim == 0 or array.size == 0:
        return "a plain number"
    if tensor.is_buffer:
        return "a constant of the exported program"
    in_layer = any(_is_in_layer(node, makers) for node, _ in uses)
    if (
        array.size == 1
        and not in_layer
        and (not tensor.is_initializer or _GENERATED.match(tensor.name))
    ):
        return "a plain number"
    if array.min() <= _MASK_FILL and np.isin(array, (0, 1, array.min())).all():
        return "a mask"
    return None


def _is_in_layer(node: Node, makers: dict[str, str]) -> bool:
    """Whether the node's stored inputs are a layer's weights, whatever their size."""
    is_bias = node.op_type == "Add" and any(makers.get(x) in _PRODUCTS for x in node.inputs)
    return (
        is_bias or node.op_type in {*_PRODUCTS, "PRelu"} or node.op_type.endswith("Normalization")
    )

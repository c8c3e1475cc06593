"""Readable names for weights that an exporter has called `val_65` or `onnx::MatMul_787`."""

import re

from onnxgrad.onnx_io.network import Network, Node, Uses

#: The names that exporters make up.
GENERATED = re.compile(r"val_\d+|onnx::|/|\d+$|_?const|scalar_tensor|.*Constant", re.IGNORECASE)
_RECURRENT = {1: "weight_ih", 2: "weight_hh", 3: "bias"}
_ROLES = {"LSTM": _RECURRENT, "GRU": _RECURRENT, "RNN": _RECURRENT, "Add": {0: "bias", 1: "bias"}}


def find_aliases(network: Network, uses: Uses) -> dict[str, str]:
    """From what the exporter recorded, else a neighbouring bias, else the node's scope."""
    users = {name: node for node in reversed(network.nodes) for name in node.inputs}
    aliases: dict[str, str] = {}
    taken = set(network.parameters)
    for tensor, used_by in uses.items():
        if tensor.name in network.parameters and GENERATED.match(tensor.name) and used_by:
            node, place = used_by[0]
            alias = (
                tensor.source
                or beside_bias(node, users.get(node.outputs[0]))
                or _in_scope(node, place)
            )
            if alias:
                aliases[tensor.name] = alias if alias not in taken else f"{alias}.{len(aliases)}"
                taken.add(alias)
    return aliases


def beside_bias(node: Node, following: Node | None) -> str:
    neighbours = [
        *node.inputs,
        *(following.inputs if following and following.op_type == "Add" else ()),
    ]
    return next(
        (name.removesuffix("bias") + "weight" for name in neighbours if name.endswith(".bias")), ""
    )


def _in_scope(node: Node, place: int) -> str:
    role = _ROLES.get(node.op_type, {2: "bias"}).get(place, "weight")
    return node.scope and f"{node.scope}.{role}"

"""Applies a network's nodes to tensors: a loaded model is a function like any other."""

from collections.abc import Collection, Mapping

from onnxgrad import ops
from onnxgrad.dtypes import HALVES
from onnxgrad.errors import Error, ModelError
from onnxgrad.ir import located
from onnxgrad.onnx_io.network import Network, Node, Stored
from onnxgrad.ops import DataDependent, Parameter, Tensor


def stored_tensor(stored: Stored) -> Tensor:
    if isinstance(stored.contents, Parameter):
        return stored.contents
    array = stored.contents
    if array.size == 1:
        return ops.literal(array.item(), array.dtype).reshape(array.shape)
    return ops.constant(array)


def execute(
    network: Network, inputs: Mapping[str, Tensor], watched: Collection[str] = ()
) -> dict[str, Tensor]:
    """Every named tensor. Gradients can be taken with respect to the `watched` results of nodes."""
    tensors = {name: stored_tensor(stored) for name, stored in network.constants.items()}
    tensors.update(inputs)
    for node in network.nodes:
        with located(node.origin):
            results = _apply(node, [tensors[name] if name else None for name in node.inputs])
            for name, result in zip(node.outputs, results, strict=False):
                tensors[name] = ops.watch(result) if name in watched else result
    tensors.pop("", None)
    # Half-precision weights are held as float32, which widens whatever is computed from them.
    for name, port in network.outputs.items():
        if port.dtype in HALVES and name not in watched:
            tensors[name] = tensors[name].astype(port.dtype)
    return tensors


def _apply(node: Node, inputs: list[Tensor | None]) -> list[Tensor]:
    try:
        result = node.definition.function(*inputs, **node.attributes)
    except DataDependent as error:
        error.args = (f"{node.origin}: {error}",)
        raise
    except Error as error:
        raise type(error)(f"{node.origin}: {error}") from error
    except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
        shown = ", ".join("nothing" if x is None else str(x.type) for x in inputs)
        raise ModelError(f"{node.origin} is not valid on {shown}: {error}") from error
    results = [result] if isinstance(result, Tensor) else list(result)
    if len(results) < len(node.outputs):
        raise ModelError(f"{node.origin} names {len(node.outputs)} outputs, but has {len(results)}")
    return results

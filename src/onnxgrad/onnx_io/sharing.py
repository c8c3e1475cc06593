"""Weights that an exporter has merged, duplicated or hidden: finding and mending them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper

from onnxgrad.errors import ArgumentError, ShapeError
from onnxgrad.onnx_io import protos
from onnxgrad.onnx_io.flatten import link
from onnxgrad.onnx_io.network import Claim, Network, Stored
from onnxgrad.onnx_io.weights import STATISTICS, find_uses, find_weights, is_statistic

#: The scope of a node that shares a weight on purpose.
_TIED = "tied"


def sharing_doubts(network: Network) -> dict[str, str]:
    """For each weight whose sharing may not be what its author meant: why, and the remedy."""
    doubts, by_shape = {}, defaultdict(list)
    copied = {x.inputs[0] for x in network.nodes if x.op_type == "Identity" and x.scope != _TIED}
    for tensor, uses in find_uses(network).items():
        name, array = tensor.name, tensor.array
        if name not in network.parameters:
            continue
        is_uniform = bool(
            (array.flat[:64] == array.flat[0]).all() and (array == array.flat[0]).all()
        )
        users = {id(node) for node, _ in uses}
        if len(users) > 1 and array.ndim == 1 and (is_uniform or name in copied):
            doubts[name] = (
                f"{name!r} serves {len(users)} nodes, probably because the exporter merged equal "
                f"tensors; they train as one unless you call untie({name!r})"
            )
        elif array.ndim == 2 and not is_uniform:
            by_shape[tuple(sorted(array.shape)), array.flat[0], array.flat[-1]].append(tensor)
    for a, b in (pair for group in by_shape.values() for pair in itertools.pairwise(group)):
        if _is_transposed(a, b) or np.array_equal(a.array, b.array):
            doubts[b.name] = (
                f"{b.name!r} is a {'transposed ' * _is_transposed(a, b)}copy of {a.name!r}; "
                f"they train apart unless you call tie({a.name!r}, {b.name!r})"
            )
    return doubts


def _is_transposed(a: Stored, b: Stored) -> bool:
    return np.array_equal(a.array.T, b.array) and not np.array_equal(a.array, b.array)


def _edited(
    network: Network, edit: Callable[[GraphProto, dict[int, Stored]], list[TensorProto]]
) -> Network:
    """`edit` changes the main graph, and gives the tensors that it has added."""
    model = ModelProto.FromString(network.skeleton)
    alive = list(protos.tensors(model))
    stored = dict(zip(map(id, alive), network.tensors, strict=True))
    alive += edit(model.graph, stored)  # An id holds only while its object lives.
    model.ir_version = max(model.ir_version, 4)  # Before that, initializers had to be inputs too.
    result = Network(paths=network.paths, metadata=network.metadata, edits=network.edits)
    link(result, model, stored)
    find_weights(result)
    return result


def tied(network: Network, kept: str, dropped: str) -> Network:
    a, b = network.constants[kept], network.constants[dropped]
    if a is b or a.dtype != b.dtype or b.array.shape not in (a.array.shape, a.array.T.shape):
        shown = [f"{x.name!r} is {x.dtype}{list(x.array.shape)}" for x in (a, b)]
        raise ShapeError(
            f"two weights of one type and shape can be tied, but {' and '.join(shown)}"
        )
    op = "Transpose" if a.array.shape != b.array.shape or _is_transposed(a, b) else "Identity"

    def edit(graph: GraphProto, stored: dict[int, Stored]) -> list[TensorProto]:
        for name in (kept, dropped):
            _remove(graph, name)
        graph.node.insert(
            0, helper.make_node(op, [kept], [dropped], f"{_TIED}/{op}_{len(graph.node)}")
        )
        return [_add(graph, stored, kept, a)]  # As an initializer, it comes before every node.

    return _edited(network, edit)


def _add(graph: GraphProto, stored: dict[int, Stored], name: str, tensor: Stored) -> TensorProto:
    data_type = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    proto: TensorProto = graph.initializer.add(
        name=name, data_type=data_type, dims=tensor.array.shape
    )
    stored[id(proto)] = tensor
    return proto


def _remove(graph: GraphProto, name: str) -> None:
    def delete(items: Any, matches: Callable[[Any], bool]) -> int:
        places = [place for place, item in enumerate(items) if matches(item)]
        for place in reversed(places):
            del items[place]
        return len(places)

    delete(graph.input, lambda x: x.name == name)
    if not delete(graph.initializer, lambda x: x.name == name) + delete(
        graph.node, lambda x: name in x.output
    ):
        raise ArgumentError(f"{name!r} is inside a subgraph or a function, and cannot be edited")


def untied(network: Network, name: str) -> Network:
    original = network.constants[name]

    def edit(graph: GraphProto, stored: dict[int, Stored]) -> list[TensorProto]:
        users = [node for node in graph.node if name in node.input]
        copies = [x.output[0] for x in users if x.op_type == "Identity"]
        fresh = _fresh_names(network, name)
        for copy in copies:
            _remove(graph, copy)
        for node in [x for x in users if x.op_type != "Identity"][1:]:
            copies.append(next(fresh))
            node.input[:] = [copies[-1] if x == name else x for x in node.input]
        if not copies:
            raise ArgumentError(f"{name!r} has only one use in the main graph")
        return [_add(graph, stored, x, _copy_of(original)) for x in copies]

    return _edited(network, edit)


def _fresh_names(network: Network, stem: str) -> Iterator[str]:
    return (x for n in itertools.count(1) if (x := f"{stem}.{n}") not in network.names)


def _copy_of(tensor: Stored) -> Stored:
    return replace(tensor, name="", source="", contents=tensor.array.copy())


def with_own_statistics(network: Network) -> Network:
    """A new BatchNorm's gain equals its variance, so exporters merge them. That is never meant."""
    merged = {
        node.inputs[place]: tensor
        for tensor, uses in find_uses(network).items()
        for node, place in uses
        if is_statistic(node, place) and not all(is_statistic(*use) for use in uses)
    }

    def edit(graph: GraphProto, stored: dict[int, Stored]) -> list[TensorProto]:
        fresh, added = _fresh_names(network, "running_statistic"), []
        for node in (x for x in graph.node if x.op_type == "BatchNormalization"):
            for place in (n for n in STATISTICS if node.input[n] in merged):
                tensor, node.input[place] = merged[node.input[place]], next(fresh)
                added.append(_add(graph, stored, node.input[place], _copy_of(tensor)))
        return added

    return _edited(network, edit) if merged else network


def unfrozen(network: Network, names: set[str]) -> Network:
    tensors = [x for x in network.constants.values() if x.name in names]
    if unsaved := next((x for x in tensors if x.claim is Claim.UNSAVED), None):
        raise ArgumentError(f"{unsaved.name!r} is no dense tensor, and could not be saved again")
    for tensor in tensors:
        tensor.claim = Claim.WEIGHT
    return _edited(network, lambda graph, stored: [])

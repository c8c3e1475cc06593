"""Weights that an exporter has merged, duplicated or hidden: finding and mending them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import replace

import numpy as np

from onnxgrad.errors import ArgumentError, ShapeError
from onnxgrad.onnx_io import protos
from onnxgrad.onnx_io.edits.editor import Editor
from onnxgrad.onnx_io.network import Claim, Network, Stored
from onnxgrad.onnx_io.weights import STATISTICS, find_uses, is_statistic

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


def tied(network: Network, kept: str, dropped: str) -> Network:
    a, b = network.constants[kept], network.constants[dropped]
    if a is b or a.dtype != b.dtype or b.array.shape not in (a.array.shape, a.array.T.shape):
        shown = [f"{x.name!r} is {x.dtype}{list(x.array.shape)}" for x in (a, b)]
        raise ShapeError(
            f"two weights of one type and shape can be tied, but {' and '.join(shown)}"
        )
    op = "Transpose" if a.array.shape != b.array.shape or _is_transposed(a, b) else "Identity"

    editor = Editor(network)
    for name in (kept, dropped):
        editor.remove(name)
    editor.move_after(editor.store(kept, a))
    editor.node(op, [kept], _TIED, dropped)
    return editor.finish()


def untied(network: Network, name: str) -> Network:
    editor = Editor(network)
    users = [node for node in editor.nodes if name in node.input]
    copies = [x.output[0] for x in users if x.op_type == "Identity"]
    for copy in copies:
        editor.remove(copy)
    for node in [x for x in users if x.op_type != "Identity"][1:]:
        copies.append(editor.fresh(name))
        protos.rename_needs(node, name, copies[-1])
    if not copies:
        raise ArgumentError(f"{name!r} has only one use in the main graph")
    for copy in copies:
        editor.store(copy, _copy_of(network.constants[name]))
    return editor.finish()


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
    if not merged:
        return network
    editor = Editor(network)
    for node in (x for x in editor.nodes if x.op_type == "BatchNormalization"):
        for place in (n for n in STATISTICS if node.input[n] in merged):
            copy = _copy_of(merged[node.input[place]])
            node.input[place] = editor.store(editor.fresh("running_statistic"), copy)
    return editor.finish()


def unfrozen(network: Network, names: set[str]) -> Network:
    tensors = [x for x in network.constants.values() if x.name in names]
    if unsaved := next((x for x in tensors if x.claim is Claim.UNSAVED), None):
        raise ArgumentError(f"{unsaved.name!r} is no dense tensor, and could not be saved again")
    for tensor in tensors:
        tensor.claim = Claim.WEIGHT
    return Editor(network).finish()

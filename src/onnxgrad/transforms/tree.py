"""Nests of tuples, lists and dictionaries, taken apart and put together again.

Any other object is a leaf, unless its `nest()` gives a hashable function that rebuilds it from its
children, and those children.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from onnxgrad.ops import Parameter, Tensor

#: None for a leaf, else (container type, keys, children).
Structure: TypeAlias = tuple[Any, tuple[Hashable, ...], tuple[Any, ...]] | None


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """None holds no leaves."""
    leaves: list[Any] = []

    def walk(node: Any) -> Structure:
        if isinstance(node, Mapping):
            return dict, tuple(node), tuple(map(walk, node.values()))
        if isinstance(node, tuple | list | None):
            return type(node), (), tuple(map(walk, node or ()))
        if hasattr(node, "nest"):
            rebuild, children = node.nest()
            return rebuild, (), tuple(map(walk, children))
        leaves.append(node)
        return None

    return leaves, walk(tree)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def builder(structure: Structure) -> Callable[[list[Any]], Any]:
    """`unflatten` for one structure: quick for the lone result that most models give."""
    match structure:
        case (kind, (key,), (None,)) if kind is dict:
            return lambda leaves: {key: leaves[0]}
    return partial(unflatten, structure)


def _build(node: Structure, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    kind, keys, children = node
    items = [_build(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    if kind is type(None):
        return None
    return kind(items) if kind in (tuple, list) else kind(*items)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray | np.generic)


def is_data(leaf: Any) -> bool:
    """An array or a tensor that will never change, as a parameter may."""
    return is_array(leaf) and not isinstance(leaf, Parameter)


def in_order_of(model: Any, tree: Any) -> Any:
    """`tree`, with the keys of its dictionaries in the order that `model`'s have."""
    if isinstance(model, Mapping) and isinstance(tree, Mapping) and model.keys() == tree.keys():
        return {key: in_order_of(model[key], tree[key]) for key in model}
    if type(model) is type(tree) in (tuple, list) and len(model) == len(tree):
        return type(tree)(map(in_order_of, model, tree))
    return tree

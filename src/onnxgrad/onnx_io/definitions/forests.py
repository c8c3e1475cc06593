"""Decision trees. Every example descends every tree at once, a level at a time."""

from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import I64, Array
from onnxgrad.errors import ModelError, UnsupportedError
from onnxgrad.onnx_io.definitions.categories import ML
from onnxgrad.onnx_io.definitions.classical import POST_TRANSFORMS, as_rows, post_transformed
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor, reductions

#: For each mode, whether it holds for a feature below, at and above the split, and for NaN.
_HOLDS = np.array(
    [
        (1, 1, 0, 0),  # <=
        (1, 0, 0, 0),  # <
        (0, 1, 1, 0),  # >=
        (0, 0, 1, 0),  # >
        (0, 1, 0, 0),  # ==
        (1, 0, 1, 1),  # !=
        (0, 1, 0, 0),  # among the members
    ],
    bool,
)
_MEMBER = 6
_AVERAGE = 0
_AGGREGATES = {0: ops.Sum, 1: ops.Sum, 2: reductions.Least, 3: reductions.Greatest}


def _members(splits: Array, modes: Array, listed: Array | None) -> Array:
    """For each node, the values that count as being at its split, padded with NaN."""
    if listed is None:
        return splits[:, None]
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)
    table = np.full((len(splits), max(1, *map(len, sets))), np.nan, splits.dtype)
    table[:, 0] = splits
    for node, members in zip(np.flatnonzero(modes == _MEMBER), sets, strict=False):
        table[node, : len(members)] = members
    return table


def _height(children: Array, roots: list[int]) -> int:
    level = np.array(roots, I64)
    for height in range(len(children) + 1):
        if not (level := level[level < len(children)]).size:
            return height
        level = np.unique(children[level])
    raise ModelError("a tree has a cycle")


@onnx_op("TreeEnsemble", 5, ML, fixed=[0])
def tree_ensemble(
    x: Tensor,
    *,
    tree_roots: list[int],
    n_targets: int,
    aggregate_function: int,
    post_transform: int,
    leaf_targetids: list[int],
    leaf_weights: Array,
    nodes_featureids: list[int],
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_truenodeids: list[int],
    nodes_trueleafs: list[int],
    nodes_falsenodeids: list[int],
    nodes_falseleafs: list[int],
    nodes_missing_value_tracks_true: Any = 0,
    membership_values: Array | None = None,
    nodes_hitrates: Any = None,
) -> Tensor:
    """Leaves are numbered after the inner nodes. `nodes_hitrates` is only a hint for speed."""
    if aggregate_function not in _AGGREGATES or post_transform not in range(len(POST_TRANSFORMS)):
        raise UnsupportedError(
            f"aggregate_function={aggregate_function} and post_transform={post_transform} must "
            "both be from 0 to 3"
        )
    x, inner = as_rows(x), len(nodes_modes)
    holds = _HOLDS[nodes_modes]
    holds[:, -1] |= np.array(nodes_missing_value_tracks_true, bool)
    if_true = np.array(nodes_truenodeids) + inner * np.array(nodes_trueleafs)
    if_false = np.array(nodes_falsenodeids) + inner * np.array(nodes_falseleafs)
    table = np.where(holds, if_true[:, None], if_false[:, None])
    children, features, splits, members = map(
        ops.tensor,
        (
            table,
            nodes_featureids,
            nodes_splits,
            _members(nodes_splits, nodes_modes, membership_values),
        ),
    )

    node = ops.broadcast_to(ops.tensor(tree_roots), (x.shape[0], len(tree_roots)))
    for _ in range(_height(table, tree_roots)):
        at = ops.minimum(node, inner - 1)
        value = ops.take_along_axis(x, features[at], 1)
        is_at = (members[at] == value[..., None]).max(-1)
        outcome = ops.where(is_at, 1, ops.where(value < splits[at], 0, 2 + ops.isnan(value)))
        node = ops.where(node < inner, children[at, outcome], node)

    weights = ops.take(leaf_weights, node - inner).astype(x.dtype)
    targets = ops.checked_indices(ops.take(leaf_targetids, node - inner), n_targets)
    scores = ops.Scatter(1, n_targets, _AGGREGATES[aggregate_function]).apply(weights, targets)
    reached = ops.Scatter(1, n_targets).apply(ops.ones_like(targets), targets) > 0
    scores = scores / len(tree_roots) if aggregate_function == _AVERAGE else scores
    return post_transformed(ops.where(reached, scores, 0), [*POST_TRANSFORMS][post_transform])

"""The ai.onnx.ml ops of linear models and of the steps around them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import F32, F64, FLOATS
from onnxgrad.errors import ShapeError
from onnxgrad.onnx_io.definitions.categories import ML, entries, one_list
from onnxgrad.onnx_io.definitions.operands import choice
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    absent = scores == 0
    return ops.where(absent, 0, ops.softmax(ops.where(absent, np.finfo(F32).min, scores), -1))


#: In the order in which TreeEnsemble numbers them.
POST_TRANSFORMS = {
    "NONE": ops.as_tensor,
    "SOFTMAX": lambda scores: ops.softmax(scores, -1),
    "LOGISTIC": ops.sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
}


def post_transformed(scores: Tensor, name: str) -> Tensor:
    transform: Any = POST_TRANSFORMS[choice("post_transform", name, *POST_TRANSFORMS)]
    return ops.as_tensor(transform(scores))


def as_rows(x: Tensor) -> Tensor:
    """A vector is one example."""
    if x.ndim not in (1, 2):
        raise ShapeError(f"the input is one example's features or a batch of them, not {x.type}")
    return x[None] if x.ndim == 1 else x


def _by_feature(name: str, values: Any, x: Tensor) -> Tensor:
    if len(values) != 1 and (len(values),) != x.shape[-1:]:
        raise ShapeError(f"{name} has {len(values)} values, which does not fit {x.type}")
    return ops.tensor(values if len(values) != 1 else values[0], x.dtype)


def _linear(x: Tensor, coefficients: list[float], intercepts: Any) -> Tensor:
    rows = as_rows(x).astype(F32)
    if len(coefficients) != len(intercepts) * rows.shape[1]:
        sizes = f"{len(coefficients)} coefficients for {len(intercepts)} scores"
        raise ShapeError(f"{sizes} do not fit {x.type}")
    weights = np.reshape(coefficients, (len(intercepts), -1)).T
    return rows @ ops.tensor(weights, F32) + ops.tensor(intercepts, F32)


@onnx_op("LinearRegressor", 1, ML)
def linear_regressor(
    x: Tensor, *, coefficients: list[float], targets: int, post_transform: str, intercepts: Any = ()
) -> Tensor:
    return post_transformed(_linear(x, coefficients, intercepts or [0] * targets), post_transform)


@onnx_op("LinearClassifier", 1, ML)
def linear_classifier(
    x: Tensor,
    *,
    coefficients: list[float],
    post_transform: str,
    multi_class: int,
    intercepts: Any = (),
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
) -> tuple[Any, Tensor]:
    """`multi_class` says how the model was fitted: `post_transform` alone decides the scores."""
    labels = one_list(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    scores = _linear(x, coefficients, intercepts or [0] * (len(coefficients) // int(x.shape[-1])))
    if scores.shape[1] == 1 and len(labels) == 2:
        scores = ops.concatenate([-scores, scores], 1)
    if scores.shape[1] != len(labels):
        raise ShapeError(f"there are {len(labels)} labels for {scores.shape[1]} scores")
    return entries(labels, scores.argmax(1)), post_transformed(scores, post_transform)


@onnx_op("Scaler", 1, ML)
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x = x.astype(F64 if x.dtype == F64 else F32)
    return ((x - _by_feature("offset", offset, x)) * _by_feature("scale", scale, x)).astype(F32)


@onnx_op("Normalizer", 1, ML)
def normalizer(x: Tensor, *, norm: str) -> Tensor:
    x = x.astype(F32)
    if choice("norm", norm, "MAX", "L1", "L2") == "MAX":
        size = x.max(-1, keepdims=True)
    else:
        size = (abs(x) if norm == "L1" else x * x).sum(-1, keepdims=True)
    size = ops.where(size == 0, 1, size)
    return x / (ops.sqrt(size) if norm == "L2" else size)


@onnx_op("Imputer", 1, ML)
def imputer(
    x: Tensor,
    *,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Any = None,
    imputed_value_int64s: Any = None,
) -> Tensor:
    values = one_list(
        imputed_value_floats=imputed_value_floats, imputed_value_int64s=imputed_value_int64s
    )
    replaced = replaced_value_float if x.dtype in FLOATS else replaced_value_int64
    missing = ops.isnan(x) if np.isnan(replaced) else x == replaced
    return ops.where(missing, _by_feature("imputed_value", values, x), x)


@onnx_op("Binarizer", 1, ML, fixed=[0])
def binarizer(x: Tensor, *, threshold: float) -> Tensor:
    return (x > threshold).astype(x.dtype)


@onnx_op("ArrayFeatureExtractor", 1, ML, fixed=[1], moves=[0])
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    return ops.take(x[None] if x.ndim == 1 else x, indices.reshape(indices.size), -1)


@onnx_op("FeatureVectorizer", 1, ML)
def feature_vectorizer(*parts: Tensor, inputdimensions: list[int]) -> Tensor:
    """Each part is cut, or padded with zeros, to its stated width."""
    pairs = zip(map(as_rows, parts), inputdimensions, strict=True)
    fitted = [ops.pad(x.astype(F32), [(0, 0), (0, width - x.shape[1])]) for x, width in pairs]
    return ops.concatenate(fitted, 1)


@dataclass(frozen=True)
class Labels:
    keys: tuple[Hashable, ...]

    def __call__(self, scores: Any) -> Any:
        """Traced scores give `Maps`, and computed ones a dictionary for each example."""
        if isinstance(scores, Tensor):
            return Maps(self, scores)
        return [dict(zip(self.keys, row, strict=True)) for row in scores.tolist()]


@dataclass(frozen=True, eq=False)
class Maps:
    """A sequence of maps from the same labels, as one matrix, so that its length stays dynamic."""

    labels: Labels
    scores: Tensor

    def nest(self) -> tuple[Labels, list[Tensor]]:
        return self.labels, [self.scores]


@onnx_op("ZipMap", 1, ML)
def zip_map(x: Tensor, *, classlabels_int64s: Any = None, classlabels_strings: Any = None) -> Maps:
    keys = one_list(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    if x.shape[-1] != len(keys):
        raise ShapeError(f"there are {len(keys)} labels for {x.type}")
    return Maps(Labels(tuple(keys.tolist())), as_rows(x))

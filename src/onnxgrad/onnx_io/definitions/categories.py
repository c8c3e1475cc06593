"""Ops that look values up among known ones: labels, categories and n-grams."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import F32, FLOATS, I64, Array
from onnxgrad.errors import ArgumentError, DTypeError, InputError, ShapeError
from onnxgrad.onnx_io.definitions.operands import choice
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.onnx_io.values import Strings
from onnxgrad.ops import Tensor

ML = "ai.onnx.ml"
_LIST_TYPES: dict[str, Any] = {
    "floats": F32,
    "int64s": I64,
    "ints": I64,
    "strings": object,
    "tensor": None,
}


def one_list(**attributes: Any) -> Array:
    """The only one of these attributes that is given, in the type that ends its name."""
    given = [(name, items) for name, items in attributes.items() if items is not None]
    if len(given) != 1:
        raise ArgumentError(f"exactly one of {', '.join(attributes)} must be given")
    ((name, items),) = given
    return np.array(items, _LIST_TYPES[name.rpartition("_")[2]])


def entries(table: Array, places: Tensor) -> Any:
    """`table[places]`, for numbers or strings."""
    if not table.dtype.hasobject:
        return ops.take(table, places)
    strings = Strings.of(table)
    return strings.vocabulary(ops.take(strings.ids, places))


def place_among(keys: Array, x: Tensor | Strings) -> Tensor:
    """Where each element last occurs in `keys`, or `len(keys)` if it does not. NaN finds NaN."""
    if isinstance(x, Strings) != keys.dtype.hasobject:
        raise DTypeError("strings cannot be looked up among numbers, nor numbers among strings")
    if isinstance(x, Strings):
        places = {word: place for place, word in enumerate(keys)}
        return x.mapped(lambda word: places.get(word, len(keys)), I64)
    found = ops.zeros(x.shape, I64)
    if len(keys) == 0:
        return found
    # A binary search for the last key that is not above x. NaN sorts last.
    order = np.argsort(keys, kind="stable")
    ordered, span = ops.tensor(keys[order]), len(keys)
    while span > 1:
        middle = found + span // 2
        found = ops.where(ops.take(ordered, middle) <= x, middle, found)
        span -= span // 2
    place = ops.where(ops.take(ordered, found) == x, ops.take(order, found), len(keys))
    if keys.dtype in FLOATS and np.isnan(keys[order[-1]]):
        return ops.where(ops.isnan(x), order[-1], place)
    return place


@onnx_op("LabelEncoder", 1, ML, fixed=[0])
def label_indices(
    x: Any, *, default_int64: int, default_string: str, classes_strings: Sequence[str] = ()
) -> Any:
    names, numbers = np.array(classes_strings, object), np.arange(len(classes_strings))
    if isinstance(x, Strings):
        return entries(np.append(numbers, default_int64), place_among(names, x))
    return entries(np.append(names, default_string), place_among(numbers, x))


@onnx_op("LabelEncoder", 2, ML, fixed=[0])
def label_encoder(
    x: Any,
    *,
    default_float: float,
    default_int64: int,
    default_string: str,
    default_tensor: Array | None = None,
    **lists: Any,
) -> Any:
    keys, values = (
        one_list(**{name: items for name, items in lists.items() if name.startswith(role)})
        for role in ("keys_", "values_")
    )
    if len(lists) != 2 or len(keys) != len(values):
        raise ArgumentError(f"{', '.join(lists)} are not keys and as many values")
    plain = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    default = np.array(plain if default_tensor is None else default_tensor, values.dtype)
    return entries(np.append(values, default), place_among(keys, x))


@onnx_op("OneHotEncoder", 1, ML, fixed=[0])
def one_hot_encoder(
    x: Any, *, zeros: int, cats_int64s: Any = None, cats_strings: Any = None
) -> Tensor:
    categories = one_list(cats_int64s=cats_int64s, cats_strings=cats_strings)
    places = place_among(categories, x if isinstance(x, Strings) else x.astype(I64))
    if not zeros:
        complaint = "a value is not among the {bound} categories"
        known = places < len(categories)
        places = ops.require(places, known, complaint, len(categories), error=InputError)
    return (places[..., None] == ops.arange(len(categories))).astype(F32)


def _gram_columns(parts: list[Tensor], grams: Array, columns: Array, base: int, other: int) -> Any:
    """The column of the n-gram that `parts` spell, or `other`: a walk down a trie of `grams`."""
    node, nodes = ops.zeros_like(parts[0]), np.zeros(len(grams), I64)
    for part, tokens in zip(parts, grams.T, strict=True):
        edges, nodes = np.unique(nodes * base + tokens, return_inverse=True)
        node = place_among(edges, node * base + part)
    table = np.full(len(edges) + 1, other)
    table[nodes] = columns
    return entries(table, node)


@onnx_op("TfIdfVectorizer", 9, fixed=[0])
def tf_idf_vectorizer(
    x: Any,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: Any = None,
    pool_strings: Any = None,
    weights: Any = None,
) -> Tensor:
    choice("mode", mode, "TF", "IDF", "TFIDF")
    if len(x.shape) not in (1, 2):
        raise ShapeError(f"the input is a row of tokens or a batch of rows, not {list(x.shape)}")
    if min(ngram_indexes) < 0:
        raise ArgumentError(f"ngram_indexes holds {min(ngram_indexes)}")
    words = one_list(pool_int64s=pool_int64s, pool_strings=pool_strings)
    words, pool = np.unique(words, return_inverse=True)
    tokens, columns, width = place_among(words, x), np.array(ngram_indexes), max(ngram_indexes) + 1
    found = [ops.full((*x.shape[:-1], 1), width, I64)]  # A spare column counts all that is unknown.
    for size, flat in enumerate(np.split(pool, ngram_counts)[1:], 1):
        grams = flat.reshape(-1, size)
        own, columns = np.split(columns, [len(grams)])
        if min_gram_length <= size <= max_gram_length and len(grams):
            for stride in range(1, 2 + max_skip_count * (size > 1)):
                if (count := x.shape[-1] - (size - 1) * stride) > 0:
                    parts = [tokens[..., n * stride : n * stride + count] for n in range(size)]
                    found.append(_gram_columns(parts, grams, own, len(words) + 1, width))
    hits = ops.concatenate(found, -1)
    counts = ops.Scatter(hits.ndim - 1, width + 1).apply(ops.ones(hits.shape), hits)[..., :width]
    counts = ops.minimum(counts, 1) if mode == "IDF" else counts
    by_column = np.ones(width, F32)
    by_column[ngram_indexes] = 1 if mode == "TF" or weights is None else weights
    return counts * by_column

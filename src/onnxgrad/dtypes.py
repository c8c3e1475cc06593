"""Element types. They are NumPy's, with bfloat16 from ml_dtypes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

BOOL: DType = np.dtype(np.bool_)
U8: DType = np.dtype(np.uint8)
U16: DType = np.dtype(np.uint16)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

HALVES = frozenset({F16, BF16})
FLOATS = HALVES | {F32, F64}
INTEGERS: frozenset[DType] = frozenset(
    np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)
)
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {BOOL}
ALL = NUMBERS | {BOOL}


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return F32 if dtype in HALVES else dtype


def lowest(dtype: DType) -> float:
    """The identity of max."""
    if dtype in FLOATS:
        return -np.inf
    return False if dtype == BOOL else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> float:
    """The identity of min."""
    if dtype in FLOATS:
        return np.inf
    return True if dtype == BOOL else int(np.iinfo(dtype).max)

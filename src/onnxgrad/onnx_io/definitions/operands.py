"""Reading settings that are attributes in some opsets and inputs in others."""

from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.errors import UnsupportedError
from onnxgrad.ops import Tensor


def extents(setting: Any) -> list[Any]:
    """Ints, or `Dim`s where they come from a dynamic shape."""
    if isinstance(setting, list | tuple):
        return list(setting)
    known = ops.static_value(setting) if isinstance(setting, Tensor) else np.asarray(setting)
    items: list[Any] = known.reshape(-1).tolist()
    return items


def ints(setting: Any) -> list[int]:
    return list(map(int, extents(setting)))


def number(setting: Any) -> Any:
    (item,) = extents(setting)
    return item


def choice(name: str, value: str, *supported: str) -> str:
    if value not in supported:
        raise UnsupportedError(f"{name}={value!r} is not among {', '.join(supported)}")
    return value

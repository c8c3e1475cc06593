"""`x.at[key].set(y)`: what NumPy does by assignment, as a new tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import BOOL, FLOATS
from onnxgrad.errors import DTypeError
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.scattering import scatter


@dataclass(frozen=True, eq=False)
class At:
    """Where a place is named twice, the last `set` wins, and the other updates all count."""

    x: Tensor
    key: Any = ...

    def __getitem__(self, key: Any) -> At:
        return At(self.x, key)

    def set(self, new: Any) -> Tensor:
        return self._updated(new, "none")

    def add(self, new: Any) -> Tensor:
        return self._updated(new, "add")

    def multiply(self, new: Any) -> Tensor:
        return self._updated(new, "mul")

    def min(self, new: Any) -> Tensor:
        return self._updated(new, "min")

    def max(self, new: Any) -> Tensor:
        return self._updated(new, "max")

    def _updated(self, given: Any, reduction: str) -> Tensor:
        x, new = self.x, ops.promote(self.x, given)[1]
        if new.dtype in FLOATS and x.dtype not in FLOATS:
            raise DTypeError(f"{x.type} cannot be updated with {new.type}")
        new = new.astype(x.dtype)
        key, is_array = self.key, getattr(self.key, "ndim", 0) > 0
        is_mask = is_array and key.dtype == BOOL
        if is_mask and reduction == "none" and not new.ndim and key.shape == x.shape[: key.ndim]:
            # This way no shape depends on data.
            return ops.where(ops.expand_dims(key, range(key.ndim, x.ndim)), new, x)
        if is_array and not is_mask and x.ndim:  # Whole rows move as vectors.
            rows = ops.checked_indices(key, x.shape[0])
            updates = ops.broadcast_to(new, rows.shape + x.shape[1:])
            line = rows.reshape(rows.size, *[1] * (x.ndim - 1))
            return scatter(x, line, updates.reshape(rows.size, *x.shape[1:]), 0, reduction)
        places = ops.arange(x.size).reshape(x.shape)[key]
        updates = ops.broadcast_to(new, places.shape).ravel()
        return scatter(x.ravel(), places.ravel(), updates, 0, reduction).reshape(x.shape)

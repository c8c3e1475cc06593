"""Ops that span the ranks of a job.

A rank's step is traced for its own examples. What must see the whole batch, such as a loss's mean,
asks for the `current_division`, and finds None in a single process.
"""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onnxgrad.dtypes import F64, FLOATS, Array, widened
from onnxgrad.errors import UnsupportedError
from onnxgrad.ir import Extent, TensorType
from onnxgrad.ops import context
from onnxgrad.ops.base import Gradients, TensorOp
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.leaves import as_tensor

if TYPE_CHECKING:
    from onnxgrad.distributed.world import World
    from onnxgrad.ops.division import Division


@dataclass(frozen=True)
class Collective(TensorOp):
    """Every rank runs it exactly once, so it is never folded or recomputed."""

    world: World

    def infer(self, x: TensorType, *after: TensorType) -> TensorType:
        return x

    def evaluate(self, *arrays: Array) -> Array:
        raise UnsupportedError("a step that spans several ranks cannot be interpreted")

    def __repr__(self) -> str:
        return type(self).__name__


class AllSum(Collective):
    """The sum over the ranks. It waits for them."""

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (self.apply(dy),)


class Start(Collective):
    """Sets a sum over the ranks going, once the `Start` that is its second input has been.

    Its result is for a `Finish` alone to read.
    """


@dataclass(frozen=True, repr=False)
class Deal(Start):
    """Sends each rank the rows between its two `bounds`. Gives this rank's from all the others."""

    bounds: tuple[int, ...]

    def infer(self, x: TensorType, *after: TensorType) -> TensorType:
        rows = self.bounds[self.world.rank + 1] - self.bounds[self.world.rank]
        return x.with_shape((self.world.size - 1, rows, *x.shape[1:]))


class Finish(Collective):
    """Waits for a `Start`."""


division: ContextVar[Division | None] = ContextVar("division", default=None)


def current_division() -> Division | None:
    """What happens inside `vmap` or `scan` is a matter of one example."""
    found = division.get()
    return found if found is not None and found.trace is context.trace.get() else None


def over_ranks(*terms: Any) -> tuple[Any, ...]:
    """Each summed over the ranks. In a single process they stay as they are, tensors or not."""
    found = current_division()
    return terms if found is None else tuple(found.totals(*map(as_tensor, terms)))


def count_over_ranks(own: Extent) -> Extent:
    """For something of which each example has equally many."""
    found = current_division()
    return own if found is None else own * found.examples // found.own


def sum_over_ranks(x: Any) -> Tensor:
    """Inside a loss, makes a sum over this rank's examples the sum over the whole batch."""
    total: Tensor = over_ranks(as_tensor(x))[0]
    return total


def join_ranks(x: Any) -> Tensor:
    """Inside a loss, makes this rank's rows those of the whole batch."""
    x, found = as_tensor(x), current_division()
    if found is None:
        return as_tensor(x)
    return found.joined(x.astype(widened(x.dtype) if x.dtype in FLOATS else F64)).astype(x.dtype)

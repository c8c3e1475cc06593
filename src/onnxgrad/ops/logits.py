"""Finding the logits of a classifier that ends in Softmax or Sigmoid."""

from __future__ import annotations

from enum import Enum, auto

from onnxgrad import ops
from onnxgrad.dtypes import FLOATS
from onnxgrad.ir import Value
from onnxgrad.ops.activations import Sigmoid
from onnxgrad.ops.arithmetic import Sub
from onnxgrad.ops.joining import Concat
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.logic import Cast, Surrogate
from onnxgrad.ops.losses import as_scores, ledger
from onnxgrad.ops.normalization import LogSoftmax, Softmax
from onnxgrad.ops.transcendental import Log
from onnxgrad.ops.views import View


class Ending(Enum):
    SOFTMAX = auto()
    LOG_SOFTMAX = auto()
    SIGMOID = auto()


def logits_behind(scores: Tensor) -> tuple[Tensor, Ending | None]:
    """What went into the activation that made `scores`, in their shape; or `scores` and None.

    Only a trainer's losses look: elsewhere, a result must not depend on how an operand was made.
    """
    found = None if ledger.get() is None else _behind(scores.value)
    return (scores, None) if found is None else (as_scores(found[0]), found[1])


def is_squashed(scores: Tensor) -> bool:
    """Whether they come from such an activation."""
    return _behind(scores.value) is not None


def _behind(value: Value) -> tuple[Tensor, Ending] | None:
    match value:
        case Value(Softmax(), [x]):
            return Tensor(x), Ending.SOFTMAX
        case Value(LogSoftmax(), [x]):
            return Tensor(x), Ending.LOG_SOFTMAX
        case Value(Sigmoid(), [x]):
            return Tensor(x), Ending.SIGMOID
        case Value(Log(), [x]) if (found := _behind(x)) and found[1] is Ending.SOFTMAX:
            return found[0], Ending.LOG_SOFTMAX
        case Value(View() as view, [x]) if found := _behind(x):
            return view.apply(found[0]), found[1]
        case Value(Cast(dtype), [x]) if dtype in FLOATS:
            return _behind(x)
        case Value(Surrogate(), [_, x]):
            return _behind(x)
        case Value(Concat(axis), [Value(Sub(), [one, p]), second]) if p is second:
            # Both classes' probabilities from one sigmoid, as scikit-learn's converter writes them.
            found = _behind(p)
            if found and found[1] is Ending.SIGMOID and _is_one(Tensor(one)):
                return ops.concatenate([ops.zeros_like(found[0]), found[0]], axis), Ending.SOFTMAX
    return None


def _is_one(x: Tensor) -> bool:
    while isinstance(x.value.op, View):
        x = Tensor(x.value.inputs[0])
    return ops.is_static(x) and bool((ops.static_value(x) == 1).all())

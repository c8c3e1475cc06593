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


def logits_behind(scores: Tensor, normalised: bool = False) -> tuple[Tensor, Ending | None]:
    """What went into the activation that made `scores`, in their shape; or `scores` and None.

    If `normalised`, the logarithms of the probabilities instead. Only a trainer's losses look:
    elsewhere, a result must not depend on how an operand was made.
    """
    found = None if ledger.get() is None else _behind(scores.value, normalised)
    return (scores, None) if found is None else (as_scores(found[0]), found[1])


def is_squashed(scores: Tensor) -> bool:
    """Whether they come from such an activation."""
    return _behind(scores.value, normalised=False) is not None


def _behind(value: Value, normalised: bool) -> tuple[Tensor, Ending] | None:
    match value:
        case Value(Softmax(axes) | LogSoftmax(axes), [x]):
            ending = Ending.SOFTMAX if isinstance(value.op, Softmax) else Ending.LOG_SOFTMAX
            return ops.log_softmax(Tensor(x), axes) if normalised else Tensor(x), ending
        case Value(Sigmoid(), [x]):
            return -ops.softplus(-Tensor(x)) if normalised else Tensor(x), Ending.SIGMOID
        case Value(Log(), [x]) if (found := _behind(x, normalised)) and found[1] is Ending.SOFTMAX:
            return found[0], Ending.LOG_SOFTMAX
        case Value(View() as view, [x]) if found := _behind(x, normalised):
            return view.apply(found[0]), found[1]
        case Value(Cast(dtype), [x]) if dtype in FLOATS:
            return _behind(x, normalised)
        case Value(Surrogate(), [_, x]):
            return _behind(x, normalised)
        case Value(Concat(axis), [Value(Sub(), [one, p]), second]) if p is second:
            # Both classes' probabilities from one sigmoid, as scikit-learn's converter writes them.
            found = _behind(p, normalised=False)
            if found and found[1] is Ending.SIGMOID and _is_one(Tensor(one)):
                pair = ops.concatenate([ops.zeros_like(found[0]), found[0]], axis)
                return ops.log_softmax(pair, axis) if normalised else pair, Ending.SOFTMAX
    return None


def _is_one(x: Tensor) -> bool:
    while isinstance(x.value.op, View):
        x = Tensor(x.value.inputs[0])
    return ops.is_static(x) and bool((ops.static_value(x) == 1).all())

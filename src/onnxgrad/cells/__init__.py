"""Automatic batching: calls of `cell`s go on a tape, and those that are ready run as one batch.

`calls` and `plain` record on a `tape`. `schedule` orders the calls, and `batches` runs them with
the `ladders` of plans that their `forms` have. `gradients` differentiates any loss.
"""

from onnxgrad.cells.calls import cell
from onnxgrad.cells.gradients import Backward, Gradient
from onnxgrad.cells.reading import read
from onnxgrad.ops import Tensor

Tensor.reader = staticmethod(read)

__all__ = ["Backward", "Gradient", "cell"]

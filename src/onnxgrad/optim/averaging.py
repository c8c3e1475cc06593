"""A running average of the weights."""

from __future__ import annotations

from collections.abc import Iterable

from onnxgrad import ops
from onnxgrad.dtypes import F64
from onnxgrad.ops import Parameter, Tensor
from onnxgrad.optim.base import zeros_for
from onnxgrad.ranges import check_range


class Average:
    """The weights of k updates ago count `decay` ** k, so a decay of 1 counts all alike.

    The first `after` updates are left out.
    """

    def __init__(self, decay: float, after: int) -> None:
        self.decay = check_range("average", decay, most=1)
        self.after = int(check_range("average_after", after))
        self.updates = Parameter(ops.zeros((), F64), "averaged updates")
        self.means: dict[Parameter, Parameter] = {}

    def add(self, parameters: Iterable[Parameter]) -> None:
        """Take in their new values, as part of the function that is being traced."""
        self.updates.assign(self.updates + 1)
        share = self._share(ops.maximum(self.updates - self.after, 1))
        for x in parameters:
            if x not in self.means:
                self.means[x] = zeros_for(x, "average")
            mean = self.means[x]
            mean.assign(mean + (x - mean) * share.astype(x.dtype))

    def _share(self, count: Tensor) -> Tensor:
        return 1 / count if self.decay == 1 else (1 - self.decay) / (1 - self.decay**count)

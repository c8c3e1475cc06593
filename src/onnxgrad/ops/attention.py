"""Attention, as one op."""

from __future__ import annotations

from dataclasses import dataclass

from onnxgrad.ir import TensorType
from onnxgrad.ops.base import Composite, Gradients
from onnxgrad.ops.dropouts import Dropout
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.logic import isnan, where
from onnxgrad.ops.normalization import Softmax
from onnxgrad.ops.products import Dot
from onnxgrad.ops.views import expand_dims


@dataclass(frozen=True)
class Attention(Composite):
    """mix(dropout(softmax(masked(scores(q, k) * scale))), v), of q, k, v, a mask and dropout's key.

    The mask is added to the scores or, given a `fill`, says which of them are not replaced by that.
    """

    scores: Dot
    scale: float
    fill: float | None
    softmax: Softmax
    clears_nan: bool  #: As PyTorch's exporter does after the softmax.
    dropout: Dropout | None
    mix: Dot

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *_: TensorType) -> TensorType:
        return self.mix.infer(self.scores.infer(q, k), v)

    def _weights(self, q: Tensor, k: Tensor, mask: Tensor) -> Tensor:
        logits = self.scores.apply(q, k) * self.scale
        masked = logits + mask if self.fill is None else where(mask, logits, self.fill)
        weights = self.softmax.apply(masked)
        return where(isnan(weights), 0, weights) if self.clears_nan else weights

    def _dropped(self, x: Tensor, key: tuple[Tensor, ...]) -> Tensor:
        return x if self.dropout is None else Tensor(self.dropout.results(x.value, key[0].value)[0])

    def decompose(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *key: Tensor) -> Tensor:
        return self.mix.apply(self._dropped(self._weights(q, k, mask), key), v)

    def vjp(
        self, dy: Tensor, y: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *key: Tensor
    ) -> Gradients:
        weights = self._weights(q, k, mask)
        d_dropped, dv = self.mix.gradients(dy, self._dropped(weights, key), v)
        # Softmax's gradient needs each row's sum of weight * d_weight. That equals the row's sum of
        # y * dy, which is small and ready early, so the rest is an epilogue of the product above.
        rows, out = [x for x in self.mix.left if x in self.mix.out], self.mix.out
        sums = (dy * y).sum([axis for axis, label in enumerate(out) if label not in rows])
        sums = sums.transpose([sorted(rows, key=out.index).index(label) for label in rows])
        d_logits = weights * (self._dropped(d_dropped, key) - expand_dims(sums, self.softmax.axes))
        d_scores = d_logits if self.fill is None else where(mask, d_logits, 0)
        dq, dk = self.scores.gradients(d_scores * self.scale, q, k)
        return dq, dk, dv, d_logits if self.fill is None else None, *[None] * len(key)

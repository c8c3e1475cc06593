"""Attention, as one op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxgrad.ir import MultiOp, TensorType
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

    def weights(self, q: Tensor, k: Tensor, mask: Tensor) -> Tensor:
        logits = self.scores.apply(q, k) * self.scale
        masked = logits + mask if self.fill is None else where(mask, logits, self.fill)
        weights = self.softmax.apply(masked)
        return where(isnan(weights), 0, weights) if self.clears_nan else weights

    def dropped(self, x: Tensor, key: tuple[Tensor, ...]) -> Tensor:
        return x if self.dropout is None else Tensor(self.dropout.results(x.value, key[0].value)[0])

    def decompose(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *key: Tensor) -> Tensor:
        return self.mix.apply(self.dropped(self.weights(q, k, mask), key), v)

    def vjp(self, dy: Tensor, y: Tensor, *inputs: Tensor) -> Gradients:
        results = AttentionGradient(self).results(*[x.value for x in (dy, y, *inputs)])
        return list(map(Tensor, results))


@dataclass(frozen=True)
class AttentionGradient(Composite, MultiOp):
    """From dy, y and `attention`'s inputs, the gradients of q, k, v and an added mask."""

    attention: Attention

    def infer_results(
        self, dy: TensorType, y: TensorType, *inputs: TensorType
    ) -> Sequence[TensorType]:
        return inputs[: 3 + (self.attention.fill is None)]

    def decompose(
        self, dy: Tensor, y: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *key: Tensor
    ) -> list[Tensor]:
        op = self.attention
        weights = op.weights(q, k, mask)
        d_dropped, dv = op.mix.gradients(dy, op.dropped(weights, key), v)
        # Softmax's gradient needs each row's sum of weight * d_weight. That equals the row's sum of
        # y * dy, which is small and ready early, so the rest is an epilogue of the product above.
        rows, out = [x for x in op.mix.left if x in op.mix.out], op.mix.out
        sums = (dy * y).sum([axis for axis, label in enumerate(out) if label not in rows])
        sums = sums.transpose([sorted(rows, key=out.index).index(label) for label in rows])
        d_logits = weights * (op.dropped(d_dropped, key) - expand_dims(sums, op.softmax.axes))
        d_scores = d_logits if op.fill is None else where(mask, d_logits, 0)
        dq, dk = op.scores.gradients(d_scores * op.scale, q, k)
        return [dq, dk, dv, d_logits][: 3 + (op.fill is None)]

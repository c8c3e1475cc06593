"""The update rules."""

from __future__ import annotations

from onnxgrad import ops
from onnxgrad.errors import ArgumentError
from onnxgrad.ops import Parameter, Tensor
from onnxgrad.optim.base import Optimizer, Rate, check_range


class SGD(Optimizer):
    def __init__(
        self,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(lr)
        self.momentum = check_range("momentum", momentum)
        self.dampening = check_range("dampening", dampening)
        self.weight_decay = check_range("weight_decay", weight_decay)
        self.nesterov = nesterov
        if nesterov and (dampening or not momentum):
            raise ArgumentError("Nesterov's method needs a momentum, and no dampening")

    def update(self, weight: Parameter, gradient: Tensor, rate: Tensor, step: Tensor) -> Tensor:
        if self.weight_decay:
            gradient += self.weight_decay * weight
        if self.momentum:
            velocity = self.state(weight, "momentum")
            share = ops.where(step == 1, ops.ones_like(step), 1 - self.dampening)
            velocity.assign(self.momentum * velocity + share.astype(weight.dtype) * gradient)
            gradient = gradient + self.momentum * velocity if self.nesterov else velocity
        return weight - rate.astype(weight.dtype) * gradient


class Adam(Optimizer):
    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(lr)
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ArgumentError(f"betas is a pair of numbers, not {betas!r}")
        self.betas = check_range("betas[0]", betas[0], 1), check_range("betas[1]", betas[1], 1)
        self.eps = check_range("eps", eps)
        self.weight_decay = check_range("weight_decay", weight_decay)

    def update(self, weight: Parameter, gradient: Tensor, rate: Tensor, step: Tensor) -> Tensor:
        if self.weight_decay:
            gradient += self.weight_decay * weight
        return weight - self._descent(weight, gradient, rate, step)

    def _descent(self, weight: Parameter, gradient: Tensor, rate: Tensor, step: Tensor) -> Tensor:
        first, second = self.betas
        mean, square = self.state(weight, "mean"), self.state(weight, "square")
        size = (rate / (1 - first**step)).astype(weight.dtype)
        correction = (1 / ops.sqrt(1 - second**step)).astype(weight.dtype)
        mean.assign(mean + (gradient - mean) * (1 - first))
        square.assign(square * second + gradient * gradient * (1 - second))
        return size * mean / (ops.sqrt(square) * correction + self.eps)


class AdamW(Adam):
    """Adam with the weight decay kept apart from the gradient."""

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay)

    def update(self, weight: Parameter, gradient: Tensor, rate: Tensor, step: Tensor) -> Tensor:
        kept = (1 - rate * self.weight_decay).astype(weight.dtype)
        return weight * kept - self._descent(weight, gradient, rate, step)

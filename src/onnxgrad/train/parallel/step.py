"""One rank's step as tensor code.

The batch's loss is the sum of the ranks' losses, each weighted by its part of the examples. The
sum that gives the gradient's norm is also the vote: no rank gets past it to the commit unless all
have passed their checks.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onnxgrad import ops
from onnxgrad.distributed.world import World
from onnxgrad.dtypes import F64, U64
from onnxgrad.ir import located
from onnxgrad.ops import Parameter, Tensor, context
from onnxgrad.ops.collectives import AllSum, division
from onnxgrad.ops.division import Division
from onnxgrad.optim.base import Gradients
from onnxgrad.train.named import Batch
from onnxgrad.train.objectives import Measured
from onnxgrad.train.parallel.dividing import division_of, unmarked
from onnxgrad.train.parallel.gradients import Exchange
from onnxgrad.train.parallel.shards import Shard
from onnxgrad.train.step import Dense, Step, recording, sum_of_squares


class RankStep(Step):
    def __init__(self, step: Step, world: World, shards: Mapping[Parameter, Shard]) -> None:
        super().__init__(**vars(step))
        self.world, self.shards = world, shards
        self._aligned: set[Parameter] = set()
        self._tracing: tuple[Division, Batch]

    def align(self) -> None:
        """Give all ranks rank 0's values of the parameters that are new, however they were made."""
        known = {"seed": self.key, **self.members.known}
        if new := {name: x for name, x in known.items() if x not in self._aligned}:
            types = [(x.storage.dtype, x.storage.shape) for x in new.values()]
            self.world.agree(f"begin with {len(new)} tensors", str(types))
            for x in new.values():
                contents = x.storage.copy()
                self.world.broadcast([contents])
                x.store(contents)
            self._aligned.update(new.values())

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        shares = super().measure(batch)
        return shares | {"loss": self._tracing[0].means(shares["loss"])[0]}

    def rehearse(self, batches: Mapping[str, Any]) -> list[Tensor]:
        """The loss of a few examples when they are divided, and when they are not.

        Nothing if it draws random numbers, since the two would then differ anyway.
        """
        mode = context.Mode(training=False)
        divided = self._forward(batches["part"], mode).loss
        whole = super()._forward(batches["whole"], mode).loss
        return [] if recording().entropy.position else [*self._tracing[0].means(divided), whole]

    def _forward(self, batch: Batch, mode: context.Mode) -> Measured:
        self._tracing = divided, own = division_of(self.world, batch), unmarked(batch)
        if mode.keys is not None:
            root = ops.fold_in(mode.keys.root, ops.tensor(self.world.rank, U64))
            mode = replace(mode, keys=context.KeyStream(root))
        with context.setting(division, divided):
            measured = super()._forward(own, mode)
        self.align()
        return measured

    def _backward(self, loss: Tensor) -> tuple[Tensor, Dense]:
        divided, batch = self._tracing
        loss, gradients = super()._backward(loss * divided.weight.astype(loss.dtype))
        # The backward pass ends with the weights that the forward pass read first.
        ordered = {x: gradients[x] for x in reversed(recording().reads) if x in gradients}
        with located("the sum over the ranks"):
            sums = Exchange(divided, batch, self.shards).summed(ordered)
            return AllSum(self.world).apply(loss), sums

    def _norm(self, gradients: Gradients) -> Tensor:
        """What all ranks hold is counted on rank 0. All then clip by the same bits."""
        own: Gradients = {x: g for x, g in gradients.items() if isinstance(x, Shard)}
        common = {x: g for x, g in gradients.items() if x not in own}
        parts = (own, 1), (common, int(self.world.rank == 0))
        squares = ops.stack([sum_of_squares(part) * counts for part, counts in parts if part]).sum()
        return ops.sqrt(AllSum(self.world).apply(squares.astype(F64))).astype(squares.dtype)

    def _updated(self, x: Parameter) -> Parameter:
        return self.shards.get(x, x)

    def _commit(self, gradients: Gradients, norm: Tensor) -> list[Any]:
        for x in gradients:
            if isinstance(x, Shard):
                x.whole.assign(x.whole)  # It changes too, so no form of it is worth keeping.
        return super()._commit(gradients, norm)

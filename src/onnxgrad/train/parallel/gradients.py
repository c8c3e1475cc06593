"""Summing the ranks' gradients, as tensor code. Each message leaves once its gradients are made.

- Small gradients share a bucket, in which the kernels make them, and which is summed in place.
- A sharded weight's gradient is dealt out, and each rank sums its own rows.
- Of a table, only the rows that were looked up travel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import accumulate

from onnxgrad import ops
from onnxgrad.dtypes import F64, I64, DType, widened
from onnxgrad.ir import hint, same
from onnxgrad.ops import Parameter, Tensor
from onnxgrad.ops.collectives import Deal, Finish, Start
from onnxgrad.ops.division import Division
from onnxgrad.ops.questions import trace_inputs
from onnxgrad.optim.sparse import RowGradient
from onnxgrad.train.named import Batch
from onnxgrad.train.parallel.shards import Shard

#: Large enough that a network's latency is lost in it, and small enough that the last one is brief.
BUCKET_BYTES = 2 << 20


class Exchange:
    def __init__(self, division: Division, batch: Batch, shards: Mapping[Parameter, Shard]) -> None:
        self._division, self._world, self._batch = division, division.world, batch
        self._shards = shards
        self._last: list[Tensor] = []
        self._buckets: dict[DType, dict[Parameter, Tensor]] = defaultdict(dict)
        #: For each message, what makes sums of it. They run when all messages have been started.
        self._endings: list[Callable[[], dict[Parameter, Tensor]]] = []

    def summed(self, gradients: Mapping[Parameter, Tensor]) -> dict[Parameter, Tensor]:
        """They come in the order in which they are made. A shard takes the place of its whole."""
        for x, gradient in gradients.items():
            if rows := self._few_rows(gradient):
                self._send_rows(x, rows)
            elif x in self._shards:
                self._deal(self._shards[x], gradient)
            else:
                self._add(x, gradient.astype(widened(x.dtype)))
        for bucket in filter(None, self._buckets.values()):
            self._send(bucket)
        return {x: total.astype(x.dtype) for end in self._endings for x, total in end().items()}

    def _start(self, op: Start, x: Tensor) -> Callable[[], Tensor]:
        """Each start follows the last, so no pass can give two ranks different orders."""
        self._last = [started := op.apply(x, *self._last)]
        return lambda: Finish(self._world).apply(started)

    def _add(self, x: Parameter, gradient: Tensor) -> None:
        bucket = self._buckets[gradient.dtype]
        bucket[x] = gradient
        if sum(hint(g.size) for g in bucket.values()) * gradient.dtype.itemsize >= BUCKET_BYTES:
            self._send(self._buckets.pop(gradient.dtype))

    def _send(self, bucket: Mapping[Parameter, Tensor]) -> None:
        flat = ops.concatenate([gradient.reshape(-1) for gradient in bucket.values()])
        finish = self._start(Start(self._world), flat)

        def end() -> dict[Parameter, Tensor]:
            total, ends = finish(), accumulate(x.size for x in bucket)
            pairs = zip(bucket, ends, strict=True)
            return {x: total[stop - x.size : stop].reshape(x.shape) for x, stop in pairs}

        self._endings.append(end)

    def _deal(self, shard: Shard, gradient: Tensor) -> None:
        finish = self._start(Deal(self._world, shard.bounds), gradient)
        self._endings.append(lambda: {shard: finish().sum(0) + gradient[shard.rows]})

    def _few_rows(self, gradient: Tensor) -> RowGradient | None:
        """The rows, if all ranks' are less than the table, and each example has equally many."""
        rows, division = RowGradient.behind(gradient), self._division
        if rows is None:
            return None
        sources = trace_inputs([rows.positions.value])
        entries = [x for x in self._batch.values() if x.value in sources and x.ndim]
        if not any(same(x.size, rows.positions.size) for x in entries):
            return None
        looked_up = rows.positions.size // division.own * division.examples
        return rows if 2 * looked_up <= gradient.shape[0] else None

    def _send_rows(self, table: Parameter, rows: RowGradient) -> None:
        division, row = self._division, table.shape[1:]
        own = rows.sums.reshape(division.own, -1).astype(widened(table.dtype))
        finish = self._start(Start(self._world), division.placed(own))

        def end() -> dict[Parameter, Tensor]:
            places = division.joined(rows.positions.reshape(division.own, -1).astype(F64))
            at, sums = places.astype(I64).reshape(-1, *[1] * len(row)), finish().reshape(-1, *row)
            target: Parameter = table
            if (shard := self._shards.get(table)) is not None:
                target, at = shard, at - shard.rows.start
                is_own = (at >= 0) & (at < shard.shape[0])
                at, sums = ops.where(is_own, at, 0), ops.where(is_own, sums, 0)
            scatter = ops.Scatter(0, target.shape[0])
            return {target: scatter.apply(sums, ops.broadcast_to(at, sums.shape))}

        self._endings.append(end)

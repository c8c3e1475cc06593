"""Reductions."""

from collections.abc import Callable
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import F64, FLOATS, widened
from onnxgrad.onnx_io.definitions.operands import ints
from onnxgrad.onnx_io.registry import ALL_INPUTS, onnx_op
from onnxgrad.ops import Tensor
from onnxgrad.ops.statistics import root


def _real(x: Tensor) -> Tensor:
    return x.astype(widened(x.dtype) if x.dtype in FLOATS else F64)


#: Each keeps the reduced axes.
_REDUCTIONS: dict[str, Callable[[Tensor, tuple[int, ...]], Tensor]] = {
    "ReduceL1": lambda x, axes: abs(x).sum(axes, True),
    "ReduceL2": lambda x, axes: root((_real(x) ** 2).sum(axes, True)),
    "ReduceLogSum": lambda x, axes: ops.log(_real(x).sum(axes, True)),
    "ReduceLogSumExp": lambda x, axes: ops.logsumexp(_real(x), axes, True),
    "ReduceMax": lambda x, axes: x.max(axes, True),
    "ReduceMean": lambda x, axes: _real(x).mean(axes, True),
    "ReduceMin": lambda x, axes: x.min(axes, True),
    "ReduceProd": lambda x, axes: x.prod(axes, True),
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceSumSquare": lambda x, axes: (x.astype(widened(x.dtype)) ** 2).sum(axes, True),
}


def _register_reduction(name: str) -> None:
    @onnx_op(name, fixed=[1])
    def reduce(
        x: Tensor, axes: Any = (), *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        listed = ints(axes)
        chosen = ops.canonical_axes(listed if listed or noop_with_empty_axes else None, x.ndim)
        y = _REDUCTIONS[name](x, chosen).astype(x.dtype)
        return y if keepdims else y.squeeze(chosen)


def _register_position(name: str, find: Callable[[Tensor, int, bool, bool], Tensor]) -> None:
    @onnx_op(name, fixed=ALL_INPUTS)
    def position(x: Tensor, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        return find(x, axis, bool(keepdims), bool(select_last_index))


for _name in _REDUCTIONS:
    _register_reduction(_name)
_register_position("ArgMax", ops.argmax)
_register_position("ArgMin", ops.argmin)

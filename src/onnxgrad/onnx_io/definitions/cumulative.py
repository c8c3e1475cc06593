"""Running sums and products."""

import math

from onnxgrad import ops
from onnxgrad.onnx_io.definitions.operands import number
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor
from onnxgrad.transforms.prefixes import accumulate


@onnx_op("CumSum", 11, fixed=[1])
def cumulative_sum(x: Tensor, axis: Tensor, exclusive: int, reverse: int) -> Tensor:
    return accumulate(ops.add, 0, x, int(number(axis)), exclusive, reverse)


@onnx_op("CumProd", 26, fixed=[1])
def cumulative_product(x: Tensor, axis: Tensor, exclusive: int, reverse: int) -> Tensor:
    return accumulate(ops.multiply, 1, x, int(number(axis)), exclusive, reverse)


@onnx_op("LogCumSumExp", 29)
def log_cumulative_sum_exp(x: Tensor, axis: int) -> Tensor:
    return accumulate(ops.logaddexp, -math.inf, x, axis)

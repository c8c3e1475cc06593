"""Rules that replace an op by what it stands for."""

from onnxgrad.dtypes import HALVES, widened
from onnxgrad.ir import Value, replay, rule
from onnxgrad.ops import (
    BitCast,
    Bundle,
    Call,
    Cast,
    Composite,
    Dot,
    Elementwise,
    Fold,
    Reduce,
    Scatter,
    StopGradient,
    Surrogate,
    Tensor,
    TensorOp,
    Watch,
    Where,
)
from onnxgrad.passes.patterns import tensors


@rule(Call | Bundle)
def inline_calls(value: Value) -> list[Value] | None:
    match value.op:
        case Call() as call:
            return replay(call.specialised([x.type.shape for x in value.inputs]), value.inputs)
        case Bundle():
            return list(value.inputs)
    return None


@rule(Watch | StopGradient | Surrogate)
def drop_markers(value: Value) -> Value | None:
    """Once gradients have been taken, the marks that steered them mean nothing."""
    return value.inputs[0]


@rule(Composite)
def decompose(value: Value) -> Value | list[Value] | None:
    assert isinstance(value.op, Composite)
    result = value.op.decompose(*tensors(value))
    return result.value if isinstance(result, Tensor) else [y.value for y in result]


@rule(Elementwise | Reduce | Dot | Fold | Scatter)
def widen_halves(value: Value) -> Value | None:
    """Arithmetic on 16-bit floats is done in float32, and its result rounded."""
    op = value.op
    assert isinstance(op, TensorOp)
    if isinstance(op, BitCast | Cast | Where) or all(
        x.type.dtype not in HALVES for x in value.inputs
    ):
        return None
    return (
        op.apply(*[x.astype(widened(x.dtype)) for x in tensors(value)])
        .astype(value.type.dtype)
        .value
    )

"""RNN, GRU and LSTM: one product for the inputs of all steps, then a scan of the cell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import I64, widened
from onnxgrad.errors import ArgumentError, ShapeError, UnsupportedError
from onnxgrad.onnx_io.definitions.elementwise import elu, hard_sigmoid, thresholded_relu
from onnxgrad.onnx_io.definitions.operands import choice
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor
from onnxgrad.transforms.recurrence import (
    Activation,
    Activations,
    Cell,
    gates,
    gru_step,
    live_steps,
    lstm_step,
    run_pass,
)

#: Each function, and the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "elu": (elu, (1.0,)),
    "hardsigmoid": (hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (ops.leaky_relu, (0.01,)),
    "relu": (ops.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * ops.tanh(beta * x), (1.0, 1.0)),
    "sigmoid": (ops.sigmoid, ()),
    "softplus": (ops.softplus, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "tanh": (ops.tanh, ()),
    "thresholdedrelu": (thresholded_relu, (1.0,)),
}
#: Whether each pass over the sequence runs backwards.
_PASSES = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Only the functions that take an alpha or a beta use one up."""
    supplies = iter(alphas), iter(betas)

    def bound(name: str) -> Activation:
        function, defaults = _ACTIVATIONS[choice("activations", name.lower(), *_ACTIVATIONS)]
        settings = list(map(next, supplies, defaults))
        return lambda x: function(x, *settings)

    return list(map(bound, names))


@dataclass(frozen=True)
class _Direction:
    """What the cell of one pass is made from."""

    index: int
    weights: Tensor
    input_bias: Tensor
    state_bias: Tensor
    activations: Activations


def _clipping(activation: Activation, clip: float | None) -> Activation:
    return activation if clip is None else lambda x: activation(ops.clip(x, -clip, clip))


def _check_shape(name: str, x: Tensor | None, *shape: Any) -> None:
    if x is not None and x.shape != shape:
        raise ShapeError(f"{name} must be {x.type.with_shape(shape)}, not {x.type}")


def _layer(
    make_cell: Callable[[_Direction], tuple[Cell, Tensor]],
    gate_count: int,
    usual_activations: list[str],
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    initial: list[Tensor | None],
    /,
    *,
    direction: str,
    hidden_size: int | None = None,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **unknown: Any,
) -> tuple[Tensor, ...]:
    """`make_cell` gives a pass's cell, and the bias that can be added before the loop."""
    x, w, r, bias, lengths = operands
    if unknown:
        raise UnsupportedError(f"the attribute {min(unknown)} is not supported")
    if x.ndim != 3 or r.ndim != 3:
        raise ShapeError(f"X and R need three axes, unlike {x.type} and {r.type}")
    passes = _PASSES[choice("direction", direction, *_PASSES)]
    count, each = len(passes), len(usual_activations)
    names = activations or usual_activations * count
    if len(names) not in (each * count, each * 2):  # RNN's default names two, whatever its passes.
        raise ArgumentError(f"it takes {each * count} activations, not {len(names)}")
    functions = _activations(names, activation_alpha, activation_beta)

    def time_major(t: Tensor) -> Tensor:
        return t.swapaxes(0, 1) if layout else t

    x, w, r = ops.promote(time_major(x), w, r)
    wide, hidden = widened(x.dtype), hidden_size or r.shape[2]
    shape = count, x.shape[1], hidden
    states = [ops.zeros(shape, wide) if s is None else time_major(s).astype(wide) for s in initial]
    bias = ops.zeros((count, 2 * gate_count * hidden), wide) if bias is None else bias.astype(wide)
    _check_shape("W", w, count, gate_count * hidden, x.shape[2])
    _check_shape("R", r, count, gate_count * hidden, hidden)
    _check_shape("B", bias, count, 2 * gate_count * hidden)
    for state in states:
        _check_shape("the initial state, with the directions first,", state, *shape)
    _check_shape("sequence_lens", lengths, x.shape[1])
    live = None if lengths is None else live_steps(lengths, x.shape[0])
    x = x if live is None else ops.where(live, x, 0)  # Padding may hold NaN.

    def run(index: int, reverse: bool) -> list[Tensor]:
        own = functions[index * each :][:each]
        activations = Activations(*[_clipping(f, clip) for f in own[:2]], *own[2:])
        input_bias, state_bias = gates(bias[index], 2)
        cell, early_bias = make_cell(
            _Direction(index, r[index].astype(wide), input_bias, state_bias, activations)
        )
        projected = ops.linear(x.astype(wide), w[index].astype(wide)) + early_bias
        y, final = run_pass(cell, [state[index] for state in states], projected, live, reverse)
        if live is None:
            return [y, *final]
        # As in onnxruntime, an empty sequence ends in zeros rather than in its initial state.
        started = live.astype(I64).sum(0) > 0
        return [y, *[ops.where(started, part, 0) for part in final]]

    ys, *finals = zip(*map(run, range(count), passes), strict=True)
    y = ops.stack(ys, 2)  # In the order that the next layer reads: [steps, batch, passes, hidden].
    results = [time_major(y) if layout else y.swapaxes(1, 2)]
    results += [time_major(ops.stack(parts)) for parts in finals]
    return tuple(result.astype(x.dtype) for result in results)


@onnx_op("RNN", 7, fixed=[4])
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **settings: Any,
) -> tuple[Tensor, ...]:
    def make_cell(own: _Direction) -> tuple[Cell, Tensor]:
        def cell(state: list[Tensor], item: Tensor) -> list[Tensor]:
            return [own.activations.gate(item + ops.linear(state[0], own.weights))]

        return cell, own.input_bias + own.state_bias

    return _layer(make_cell, 1, ["Tanh"], (x, w, r, bias, lengths), [initial_h], **settings)


@onnx_op("GRU", 7, fixed=[4])
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int,
    **settings: Any,
) -> tuple[Tensor, ...]:
    def make_cell(own: _Direction) -> tuple[Cell, Tensor]:
        hidden = own.weights.shape[1]
        for_gates, for_candidate = ops.split(own.weights, [2 * hidden, hidden])

        def cell(state: list[Tensor], item: Tensor) -> list[Tensor]:
            (h,), (x_update, x_reset, x_candidate) = state, gates(item, 3)
            if linear_before_reset:
                h_update, h_reset, recalled = gates(ops.linear(h, own.weights) + own.state_bias, 3)
                recalled *= own.activations.gate(x_reset + h_reset)
            else:  # The second product has to wait for the first.
                h_update, h_reset = gates(ops.linear(h, for_gates), 2)
                recalled = ops.linear(own.activations.gate(x_reset + h_reset) * h, for_candidate)
            return gru_step(h, x_update + h_update, x_candidate + recalled, own.activations)

        return cell, own.input_bias if linear_before_reset else own.input_bias + own.state_bias

    usual = ["Sigmoid", "Tanh"]
    return _layer(make_cell, 3, usual, (x, w, r, bias, lengths), [initial_h], **settings)


@onnx_op("LSTM", 7, fixed=[4])
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int,
    **settings: Any,
) -> tuple[Tensor, ...]:
    def make_cell(own: _Direction) -> tuple[Cell, Tensor]:
        _check_shape("P", peepholes, r.shape[0], 3 * r.shape[2])
        peeps = [] if peepholes is None else gates(peepholes[own.index], 3)

        def cell(state: list[Tensor], item: Tensor) -> list[Tensor]:
            h, c = state
            admit, expose, forget, candidate = gates(item + ops.linear(h, own.weights), 4)
            if peeps:
                admit, forget = admit + peeps[0] * c, forget + peeps[2] * c
            memory = None if input_forget else forget, c
            return lstm_step(admit, candidate, expose, [memory], own.activations, *peeps[1:2])

        return cell, own.input_bias + own.state_bias

    usual, initial = ["Sigmoid", "Tanh", "Tanh"], [initial_h, initial_c]
    return _layer(make_cell, 4, usual, (x, w, r, bias, lengths), initial, **settings)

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
from onnxgrad.transforms import scan

Activation = Callable[[Tensor], Tensor]
#: From the state and a step's share of the gates to the new state, whose first part is the output.
Cell = Callable[[list[Tensor], Tensor], list[Tensor]]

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
    activations: list[Activation]
    clip: float | None

    def gate(self, activation: int, x: Tensor) -> Tensor:
        clipped = x if self.clip is None else ops.clip(x, -self.clip, self.clip)
        return self.activations[activation](clipped)


def _gates(x: Tensor, count: int) -> list[Tensor]:
    return ops.split(x, [x.shape[-1] // count] * count, -1)


def _linear(x: Tensor, weights: Tensor) -> Tensor:
    rows = range(x.ndim - 1)
    return ops.contract(x, [*rows, "k"], weights, "nk", [*rows, "n"])


def _check_shape(name: str, x: Tensor | None, *shape: Any) -> None:
    if x is not None and x.shape != shape:
        raise ShapeError(f"{name} must be {x.type.with_shape(shape)}, not {x.type}")


def _live_steps(lengths: Tensor, x: Tensor) -> Tensor:
    """[steps, batch, 1]: whether a step is within its sequence."""
    steps, batch, _ = x.shape
    _check_shape("sequence_lens", lengths, batch)
    lengths = lengths.astype(I64)
    complaint = "the sequence length {value} is not between 0 and {bound}"
    lengths = ops.require(lengths, (lengths >= 0) & (lengths <= steps), complaint, steps)
    return ops.arange(steps).reshape(steps, 1, 1) < lengths.reshape(batch, 1)


def _run_pass(
    cell: Cell, initial: list[Tensor], projected: Tensor, live: Tensor | None, reverse: bool
) -> list[Tensor]:
    """Every step's output, then the final state. Padding holds the state, so a reverse pass starts
    at each sequence's own end.
    """

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        new = cell(state, items[0])
        if live is not None:
            new = [ops.where(items[1], *pair) for pair in zip(new, state, strict=True)]
        return new, new[0]

    final, ys = scan(step, initial, [projected] + [live] * (live is not None), reverse=reverse)
    if live is None:
        return [ys, *final]
    # As in onnxruntime, an empty sequence ends in zeros rather than in its initial state.
    started = live.astype(I64).sum(0) > 0
    return [ops.where(live, ys, 0), *[ops.where(started, x, 0) for x in final]]


def _layer(
    make_cell: Callable[[_Direction], tuple[Cell, Tensor]],
    gates: int,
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
    bias = ops.zeros((count, 2 * gates * hidden), wide) if bias is None else bias.astype(wide)
    _check_shape("W", w, count, gates * hidden, x.shape[2])
    _check_shape("R", r, count, gates * hidden, hidden)
    _check_shape("B", bias, count, 2 * gates * hidden)
    for state in states:
        _check_shape("the initial state, with the directions first,", state, *shape)
    live = None if lengths is None else _live_steps(lengths, x)
    x = x if live is None else ops.where(live, x, 0)  # Padding may hold NaN.

    def run(index: int, reverse: bool) -> list[Tensor]:
        own = functions[index * each :][:each]
        input_bias, state_bias = _gates(bias[index], 2)
        cell, early_bias = make_cell(
            _Direction(index, r[index].astype(wide), input_bias, state_bias, own, clip)
        )
        projected = _linear(x.astype(wide), w[index].astype(wide)) + early_bias
        return _run_pass(cell, [state[index] for state in states], projected, live, reverse)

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
            return [own.gate(0, item + _linear(state[0], own.weights))]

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
            (h,), (x_update, x_reset, x_candidate) = state, _gates(item, 3)
            if linear_before_reset:
                h_update, h_reset, recalled = _gates(_linear(h, own.weights) + own.state_bias, 3)
                recalled *= own.gate(0, x_reset + h_reset)
            else:  # The second product has to wait for the first.
                h_update, h_reset = _gates(_linear(h, for_gates), 2)
                recalled = _linear(own.gate(0, x_reset + h_reset) * h, for_candidate)
            update = own.gate(0, x_update + h_update)
            return [(1 - update) * own.gate(1, x_candidate + recalled) + update * h]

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
        peeps = [] if peepholes is None else _gates(peepholes[own.index], 3)

        def cell(state: list[Tensor], item: Tensor) -> list[Tensor]:
            h, c = state
            *gates, candidate = _gates(item + _linear(h, own.weights), 4)

            def gate(place: int, seen: Tensor) -> Tensor:
                """In ONNX's order: input, output, forget."""
                return own.gate(0, gates[place] + peeps[place] * seen if peeps else gates[place])

            admit = gate(0, c)
            c = (1 - admit if input_forget else gate(2, c)) * c + admit * own.gate(1, candidate)
            return [gate(1, c) * own.activations[2](c), c]

        return cell, own.input_bias + own.state_bias

    usual, initial = ["Sigmoid", "Tanh", "Tanh"], [initial_h, initial_c]
    return _layer(make_cell, 4, usual, (x, w, r, bias, lengths), initial, **settings)

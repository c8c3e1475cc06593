"""The formulas of the recurrent cells, and a pass of one over padded sequences.

The ONNX ops and `og.nn` differ in how they store the gates, so the formulas take them one by one,
before their activations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnxgrad import ops
from onnxgrad.dtypes import I64
from onnxgrad.ir import Extent
from onnxgrad.ops import Tensor
from onnxgrad.transforms.loops import scan

Activation = Callable[[Tensor], Tensor]
#: From the state and a step's share of the gates to the new state, whose first part is the output.
Cell = Callable[[list[Tensor], Tensor], list[Tensor]]


class Activations(NamedTuple):
    gate: Activation = ops.sigmoid
    candidate: Activation = ops.tanh
    output: Activation = ops.tanh


USUAL = Activations()


def gates(x: Tensor, count: int) -> list[Tensor]:
    return ops.split(x, [x.shape[-1] // count] * count, -1)


def gru_step(
    h: Tensor, update: Tensor, candidate: Tensor, activations: Activations = USUAL
) -> list[Tensor]:
    """[h]. The reset gate has already had its say in `candidate`."""
    kept = activations.gate(update)
    return [(1 - kept) * activations.candidate(candidate) + kept * h]


def lstm_step(
    admit: Tensor,
    candidate: Tensor,
    expose: Tensor,
    memories: Sequence[tuple[Tensor | None, Tensor]],
    activations: Activations = USUAL,
    peephole: Tensor | None = None,
) -> list[Tensor]:
    """[h, c], from (forget gate, c) pairs: one in a chain, and one for each child in a tree.

    With no forget gate, what is admitted displaces as much. `peephole` shows `expose` the new c.
    """
    admitted = activations.gate(admit)
    c = admitted * activations.candidate(candidate)
    for forget, memory in memories:
        c = (1 - admitted if forget is None else activations.gate(forget)) * memory + c
    expose = expose if peephole is None else expose + peephole * c
    return [activations.gate(expose) * activations.output(c), c]


def live_steps(lengths: Tensor, steps: Extent) -> Tensor:
    """[steps, *lengths.shape, 1]: whether a step is within its sequence."""
    lengths = lengths.astype(I64)
    complaint = "the sequence length {value} is not between 0 and {bound}"
    lengths = ops.require(lengths, (lengths >= 0) & (lengths <= steps), complaint, steps)
    return ops.arange(steps).reshape(steps, *[1] * lengths.ndim, 1) < ops.expand_dims(lengths, -1)


def run_pass(
    cell: Cell, initial: list[Tensor], projected: Tensor, live: Tensor | None, reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    """Every step's output, and the final state.

    Padding gives zeros and holds the state, so a reverse pass starts at each sequence's own end.
    """

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        new = cell(state, items[0])
        if live is not None:
            new = [ops.where(items[1], *pair) for pair in zip(new, state, strict=True)]
        return new, new[0]

    final, ys = scan(step, initial, [projected] + [live] * (live is not None), reverse=reverse)
    return ys if live is None else ops.where(live, ys, 0), final

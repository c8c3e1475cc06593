"""Finding out what padding does to a model, by trying it on one sequence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from onnxgrad.data.examples import Examples
from onnxgrad.dtypes import F64, Array
from onnxgrad.model import Model
from onnxgrad.runtime import Engine

_TOLERANCE = 1e-3


def inputs_of(model: Model, batch: Mapping[str, Array]) -> dict[str, Array]:
    return {name: x for name, x in batch.items() if name in model.network.inputs}


def with_and_without(
    model: Model, examples: Examples, outputs: Sequence[str] | None = None
) -> dict[str, tuple[Array, Array]]:
    """Each output for the shortest sequence, padded and not. Nothing if all have one length."""
    lengths = examples.lengths
    if lengths is None or lengths.min() == lengths.max():
        return {}
    rows = np.full(2, lengths.argmin())  # A batch of one would be compiled apart.
    width = int(min(2 * lengths.min() + 8, lengths.max()))
    training = False if any(x.op_type == "Dropout" for x in model.network.nodes) else None
    batches = (inputs_of(model, examples.take(rows, n)) for n in (width, None))
    longer, shorter = (model.run(batch, outputs, training) for batch in batches)
    return {x: (longer[x], y) for x, y in shorter.items() if isinstance(y, np.ndarray)}


def is_harmless(model: Model, examples: Examples) -> bool:
    """Having a mask is no proof: a model may pool over the padding, or read its last position."""
    if model.engine.precision != "float32":  # Its rounding would pass for an effect.
        model = Model(model.network, Engine(model.engine.threads))
    for longer, shorter in with_and_without(model, examples).values():
        if shorter.dtype.hasobject:
            return False
        shared = longer[tuple(map(slice, shorter.shape))].astype(F64)
        scale = np.abs(shared).max(initial=0)
        if not np.allclose(shared, shorter.astype(F64), 0, _TOLERANCE * scale):
            return False
    return True

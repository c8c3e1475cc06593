"""Checks a model's compiled results and gradients against the interpreter in float64."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnxgrad.dtypes import F64, FLOATS, HALVES, Array
from onnxgrad.model import Model
from onnxgrad.transforms import tree

#: Relative errors. A ReLU that rounds to the other side of 0 moves a gradient by up to about 0.5%.
VALUE_TOLERANCE, HALF_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 2e-2, 2e-2
_STEP = 1e-6


class Finding(NamedTuple):
    subject: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def check(model: Model, inputs: Mapping[str, Any], groups: int = 8) -> Iterator[Finding]:
    """Each output; then the gradients, each group of them along one random direction."""
    mode: dict[str, Any] = {"training": False, "seed": 0}
    outputs = model.run(inputs, **mode)
    interpret = model.runner(training=False).interpreter(model.seeded(inputs, 0))
    for name, expected in interpret({}).items():
        pairs = zip(tree.flatten(outputs[name])[0], tree.flatten(expected)[0], strict=True)
        for y, wanted in pairs:
            tolerance = HALF_TOLERANCE if np.asarray(y).dtype in HALVES else VALUE_TOLERANCE
            yield Finding(
                f"the output {name!r}", _distance(np.asarray(y), np.asarray(wanted)), tolerance
            )

    rng = np.random.default_rng(0)
    cotangents = {name: rng.normal(size=y.shape) for name, y in outputs.items() if _is_real(y)}
    fed = [name for name, x in model.conformed(inputs).items() if _is_real(x)]
    weights = [name for name in model.parameters if name not in inputs]
    gradients = model.vjp(inputs, cotangents, [*fed, *weights], **mode) if cotangents else {}
    size = max(-(-len(weights) // groups), 1)
    parts = [[name] for name in fed] + [weights[n : n + size] for n in range(0, len(weights), size)]
    for names in parts if gradients else ():
        directions = {name: np.asarray(rng.normal(size=gradients[name].shape)) for name in names}
        ahead, behind = (
            interpret(
                {
                    name if name in fed else model.parameters[name]: step * d
                    for name, d in directions.items()
                }
            )
            for step in (_STEP, -_STEP)
        )
        slope = sum(((ahead[y] - behind[y]) * dy).sum() for y, dy in cotangents.items()) / (
            2 * _STEP
        )
        found = sum((gradients[name] * d).sum() for name, d in directions.items())
        # Along a random direction, a gradient's slope is about its norm.
        typical = np.sqrt(sum((gradients[name].astype(F64) ** 2).sum() for name in names))
        subject = f"the gradient of {names[0]!r}" + f" and {len(names) - 1} more" * (len(names) > 1)
        yield Finding(
            subject, abs(found - slope) / max(typical, abs(slope), _STEP), GRADIENT_TOLERANCE
        )


def _is_real(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype in FLOATS


def _distance(actual: Array, expected: Array) -> float:
    """The largest error against the largest value; for other types, the share that differs."""
    if actual.dtype not in FLOATS:
        return float((actual != expected).sum() / max(actual.size, 1))
    finite, actual = np.isfinite(expected), actual.astype(F64)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    error = abs(actual[finite] - expected[finite]).max(initial=0)
    return float(error / abs(expected[finite]).max(initial=np.finfo(F64).tiny))

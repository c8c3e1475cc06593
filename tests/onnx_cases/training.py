"""Losses, update rules and random ops. `test_sampling` has the distributions of the last."""

import numpy as np
from onnx.reference import ReferenceEvaluator

from onnx_cases import Case, Fed, floats, ints, uniform

SCORES, LABELS = (2, 5, 3), Fed(ints([0, 4, 2], [2, 1, 3]))
PADDED = Fed(ints(3, -100, 0))
WEIGHTS = uniform(0.5, 2, 5)
LOSSES = {"NegativeLogLikelihoodLoss": 1, "SoftmaxCrossEntropyLoss": 2}
SHAPES = [(3, 19), (4,)]
SQUARES = [uniform(0.5, 2, *shape) for shape in SHAPES]


def update(op, step, state, **attributes):
    inputs = [np.float32(0.1), np.int64(step), *SHAPES * 2, *state]

    def judge(*arrays):
        """ONNX's evaluator widens some of the results."""
        proto, feeds = case.build()
        return [y.astype("f4") for y in ReferenceEvaluator(proto).run(None, feeds)]

    attributes["norm_coefficient"] = 0.02
    case = Case(op, inputs, attributes, 1, 2 + len(state), "ai.onnx.preview.training", judge)
    return case


CASES = [
    *[
        Case(op, [SCORES, LABELS, *weights], {"reduction": reduction}, outputs=outputs)
        for op, outputs in LOSSES.items()
        for reduction in ("none", "sum", "mean")
        for weights in ([], [WEIGHTS])
    ],
    *[
        Case(op, [(3, 5), PADDED, *weights], {"ignore_index": -100}, v)
        for op in LOSSES
        for weights, v in (([], 12), ([WEIGHTS], 13))
    ],
    update("Adagrad", 3, SQUARES, decay_factor=0.1),
    *[update("Adam", step, SHAPES + SQUARES, norm_coefficient_post=0.1) for step in (0, 3)],
    *[
        update("Momentum", step, SHAPES, alpha=0.9, beta=0.5, mode=mode)
        for step in (0, 3)
        for mode in ("standard", "nesterov")
    ],
    # Distributions with one outcome, on which every generator agrees.
    Case("RandomUniform", [], {"shape": [2, 3], "low": 2.0, "high": 2.0}, 7),
    Case("RandomUniformLike", [(2, 3)], {"low": -1.0, "high": -1.0}, 7),
    Case(
        "RandomNormal",
        [],
        {"shape": [4], "mean": 3.0, "scale": 0.0, "dtype": 11},
        7,
        judge="reference",
    ),
    Case("RandomNormalLike", [(2, 3)], {"mean": 3.0, "scale": 0.0}, judge="reference"),
    Case("Bernoulli", [Fed(floats(0, 1, 1))], judge=lambda chance: chance, smooth=False),
    Case("Multinomial", [Fed(floats([-999, 0, -999], [9, -999, -999]))], {"sample_size": 4}, 7),
]

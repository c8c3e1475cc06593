"""RNN, GRU and LSTM."""

import numpy as np

from onnx_cases import Case, Fed

STEPS, BATCH, WIDTH, HIDDEN = 4, 3, 6, 5
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
LENGTHS = Fed(np.array([2, 4, 0], np.int32))


def layer(op, inputs=3, lengths=None, opset=22, **attributes):
    """A node with its first `inputs` inputs."""
    count, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[op] * HIDDEN
    order = slice(None, None, -1 if attributes.get("layout") else 1)
    x, state = (*(STEPS, BATCH)[order], WIDTH), (*(count, BATCH)[order], HIDDEN)
    weights = [(count, rows, WIDTH), (count, rows, HIDDEN), (count, 2 * rows)]
    return Case(
        op,
        [x, *weights, lengths, state, state, (count, 3 * HIDDEN)][:inputs],
        attributes | {"hidden_size": HIDDEN},
        opset,
        outputs=2 + (op == "LSTM"),
        judge="reference" if attributes.get("layout") else "onnxruntime",
    )


CASES = [
    *[layer(op, opset=7) for op in GATES],
    *[layer(op, 6, LENGTHS, 14, direction="bidirectional") for op in GATES],
    *[layer(op, 6, layout=1) for op in GATES],
    *[layer(op, 4, direction="reverse", clip=0.7) for op in GATES],
    layer("GRU", 6, LENGTHS, direction="bidirectional", linear_before_reset=1),
    layer("LSTM", 8, direction="bidirectional"),
    layer("LSTM", 7, input_forget=1),
    layer("RNN", activations=["Relu"]),
    layer(
        "GRU",
        direction="bidirectional",
        activations=["Sigmoid", "Softplus", "Softsign", "ThresholdedRelu"],
        activation_alpha=[0.4],
    ),
    layer(
        "LSTM",
        direction="bidirectional",
        activations=["HardSigmoid", "LeakyRelu", "ScaledTanh", "Sigmoid", "Elu", "Affine"],
        activation_alpha=[0.3, 0.1, 0.8, 0.5, 0.2],
        activation_beta=[0.4, 1.5, 0.1],
    ),
]

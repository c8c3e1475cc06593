"""Teach onnxgrad an op that a file uses and ONNX does not define.

An op is a function of tensors. Its gradient, its batching and its fused kernel follow from that.
"""

import numpy as np
from onnx import parser

import onnxgrad as og


@og.onnx_op("Snake", since=1, domain="example")
def snake(x: og.Tensor, frequency: og.Tensor, *, epsilon: float = 1e-9) -> og.Tensor:
    """Inputs come by position, and attributes by name."""
    return x + og.sin(frequency * x) ** 2 / (frequency + epsilon)


model = og.load(
    parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "example": 1]>
        g (float[n, 2] x) => (float[n, 2] y) <float[2] frequency = {1, 1}> {
            y = example.Snake<epsilon = 1e-6>(x, frequency)
        }""")
)
x = np.random.default_rng(0).uniform(-1, 1, (512, 2))
wanted = np.array([0.5, 2.0])
trainer = og.Trainer(model, "mse", og.optim.Adam(0.05))
trainer.fit({"x": x, "target": x + np.sin(wanted * x) ** 2 / wanted}, epochs=20)
print("learnt frequencies:", model.parameters["frequency"].numpy().round(2))

"""Run a saved model in onnxruntime, and compare with the answers that onnxgrad gave.

python examples/check_with_onnxruntime.py MODEL.onnx DATA.npz ANSWERS.npz
"""

import sys

import numpy as np
import onnxruntime

model, data, answers = sys.argv[1], np.load(sys.argv[2]), np.load(sys.argv[3])
session = onnxruntime.InferenceSession(model)
results = session.run(list(answers), {port.name: data[port.name] for port in session.get_inputs()})
for name, result in zip(answers, results, strict=True):
    np.testing.assert_allclose(result, answers[name], rtol=1e-4, atol=1e-4)
    print(
        f"onnxruntime gives the same {name}, to within {np.abs(result - answers[name]).max():.1e}"
    )

"""Show which pixels a classifier's answer rests on, and ship that as an ONNX file.

onnxgrad demo && python examples/saliency.py onnxgrad-demo
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

import onnxgrad as og

folder = Path(sys.argv[1])
model = og.load(folder / "tuned.onnx")
images = np.load(folder / "test.npz")["image"][:8]


def saliency(image):
    """Each pixel times the gradient of the winning score."""
    slope = og.grad(lambda x: model({"image": x})["logits"].max(1).sum())(image)
    return {"saliency": abs(slope * image)}


def show(pictures):
    levels = (pictures / pictures.max((2, 3), keepdims=True) * 5.99).astype(int)
    for row in levels[:, 0].swapaxes(0, 1):
        print(*("".join(" .:o#@"[level] for level in line) for line in row), sep=" | ")
    print()


ours = saliency(images)["saliency"].numpy()
show(images)
show(ours)

og.export(saliency, "saliency.onnx", inputs={"image": images[:1]})  # The batch stays dynamic.
(theirs,) = onnxruntime.InferenceSession("saliency.onnx").run(None, {"image": images})
print(f"wrote saliency.onnx; onnxruntime differs by {abs(theirs - ours).max():.1e}")

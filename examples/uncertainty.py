"""Ask a classifier how sure it is, by Monte Carlo dropout.

onnxgrad demo && python examples/uncertainty.py onnxgrad-demo
"""

import sys
from pathlib import Path

import numpy as np

import onnxgrad as og

folder = Path(sys.argv[1])
model = og.load(folder / "tuned.onnx")
train, test = (dict(np.load(folder / f"{name}.npz")) for name in ("train", "test"))

# Most exports have lost their dropout. This drops whole channels, and the model gets used to it.
model.add_dropout("relu1", 0.2, shape=(None, None, 1, 1))
og.Trainer(model, "cross_entropy", og.optim.AdamW(1e-3)).fit(train, epochs=3)

mean, spread = model.sample({"image": test["image"]}, n=50, seed=0)["logits"]
second, first = np.argsort(mean)[:, -2:].T
rows = np.arange(len(mean))
# How far the best score is ahead of the next, in units of their spread.
lead = (mean[rows, first] - mean[rows, second]) / np.hypot(
    spread[rows, first], spread[rows, second]
)
is_right = (first == test["label"])[np.argsort(lead)]
doubtful, sure = np.split(is_right, [len(is_right) // 10])
print(f"the most doubtful tenth: accuracy {doubtful.mean():.1%}")
print(f"the rest: accuracy {sure.mean():.1%}")

"""How far float32 gradients of the loss are from PyTorch's in float64."""

import numpy as np
import torch

import onnxgrad as og
from benchmarks import models
from benchmarks.engines import pytorch


def _pytorch(workload, batch, dtype):
    model, x = models.build(workload).to(dtype), torch.from_numpy(batch["x"])
    logits = model(x.to(dtype) if x.is_floating_point() else x)
    pytorch.cross_entropy(workload, logits, torch.from_numpy(batch["label"])).backward()
    return {name: x.grad.numpy() for name, x in model.named_parameters()}


def _onnxgrad(workload, folder, batch, names):
    model, feeds = og.load(workload.path(folder)), {"x": batch["x"]}
    logits = og.tensor(model.run(feeds)["logits"])
    cotangent = og.grad(lambda logits: og.cross_entropy(logits, batch["label"]))(logits)
    return model.vjp(feeds, {"logits": np.asarray(cotangent)}, names)


def errors(workload, folder):
    """For each engine, the relative error of the whole gradient, and of its worst tensor."""
    workload, batch = workload.without_dropout(), workload.batch()
    exact = _pytorch(workload, batch, torch.float64)
    sizes = np.array([np.linalg.norm(x) for x in exact.values()])
    whole = np.linalg.norm(sizes)
    real = sizes > 1e-9 * whole  # Some are zero but for rounding, such as a key's bias.

    def of(gradients):
        misses = np.array([np.linalg.norm(gradients[name] - x) for name, x in exact.items()])
        return float(np.linalg.norm(misses) / whole), float(max(misses[real] / sizes[real]))

    return {
        "onnxgrad": of(_onnxgrad(workload, folder, batch, list(exact))),
        "torch": of(_pytorch(workload, batch, torch.float32)),
    }

"""How far float32 gradients of the loss are from PyTorch's in float64."""

import numpy as np
import torch
from torch import nn

import onnxgrad as og
from benchmarks import models
from benchmarks.engines import pytorch


def _follow(model, inputs):
    """Make each ReLU and max pool of `model` choose as it would on the next of `inputs`."""

    def choose(module, given, _):
        (x,), seen = given, torch.from_numpy(next(inputs))
        if isinstance(module, nn.ReLU):
            return x * (seen > 0)
        window = module.kernel_size, module.stride, module.padding
        places = nn.functional.max_pool2d(seen, *window, return_indices=True)[1]
        return x.flatten(2).gather(2, places.flatten(2)).view_as(places)

    for module in model.modules():
        if isinstance(module, nn.ReLU | nn.MaxPool2d):
            module.inplace = False
            module.register_forward_hook(choose)


def _pytorch(workload, batch, dtype, choices=None):
    model, x = models.build(workload).to(dtype), torch.from_numpy(batch["x"])
    if choices is not None:
        _follow(model, iter(choices))
    logits = model(x.to(dtype) if x.is_floating_point() else x)
    pytorch.cross_entropy(workload, logits, torch.from_numpy(batch["label"])).backward()
    return {name: x.grad.numpy() for name, x in model.named_parameters()}


def _onnxgrad(workload, folder, batch, names):
    model, feeds = og.load(workload.path(folder)), {"x": batch["x"]}
    logits = og.tensor(model.run(feeds)["logits"])
    cotangent = og.grad(lambda logits: og.cross_entropy(logits, batch["label"]))(logits)
    kinks = [x.inputs[0] for x in model.network.nodes if x.op_type in ("Relu", "MaxPool")]
    choices = model.run(feeds, kinks).values() if kinks else ()
    return model.vjp(feeds, {"logits": np.asarray(cotangent)}, names), choices


def errors(workload, folder):
    """The relative error of each engine's worst tensor; and ours if float64 takes our branches."""
    workload, batch = workload.without_dropout(), workload.batch()
    exact = _pytorch(workload, batch, torch.float64)
    sizes = np.array([np.linalg.norm(x) for x in exact.values()])
    real = sizes > 1e-9 * np.linalg.norm(sizes)  # Some are zero but for rounding: a key's bias.

    def worst(gradients, reference):
        misses = np.array([np.linalg.norm(gradients[name] - x) for name, x in reference.items()])
        return float(max(misses[real] / sizes[real]))

    ours, choices = _onnxgrad(workload, folder, batch, list(exact))
    return {
        "onnxgrad": worst(ours, exact),
        "torch": worst(_pytorch(workload, batch, torch.float32), exact),
        "onnxgrad, same branches": worst(ours, _pytorch(workload, batch, torch.float64, choices)),
    }

"""What PyTorch makes of a workload, once: its exports, its results, and its arithmetic."""

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

from benchmarks import models
from benchmarks.engines import pytorch
from benchmarks.jobs import sample_of
from benchmarks.workloads import CHECKED_STEPS


def _convolution_gradients(dy, x, w, *settings, **_):
    """PyTorch's own count takes no notice of groups."""
    *_, transposed, _, _, wanted = settings
    return sum(wanted[:2]) * conv_flop_count(x, w, dy, transposed)


def _flops(workload):
    """Of the direct products and convolutions. The fused kernels would go uncounted."""
    x, model = torch.from_numpy(workload.batch()["x"][:1]), models.build(workload)
    formulas = {torch.ops.aten.convolution_backward: _convolution_gradients}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with torch.backends.mkldnn.flags(enabled=False), sdpa_kernel(SDPBackend.MATH), counter:
        logits = model(x)
        forward = counter.get_total_flops()
        logits.sum().backward()
    size = workload.shape[0]
    return {"inference": forward * size, "training": counter.get_total_flops() * size}


def prepare(workload, folder):
    twin, batch = workload.without_dropout(), workload.batch()
    x = torch.from_numpy(batch["x"])
    for form, training in {(workload, True), (twin, True), (twin, False)}:
        models.export(models.build(form), x[:2], form.path(folder, training), training)
    with torch.no_grad():
        logits = np.asarray(models.build(twin).eval()(x))
    step = pytorch.training(twin, folder)
    expected = {
        "training": [step(batch) for _ in range(CHECKED_STEPS)],
        "inference": sample_of(logits),
    }
    return {"expected": expected, "flops": _flops(twin)}

"""Each engine at its best. Only the process that times an engine imports its module.

A module has some of these, which return the function that is timed:

- `training(workload, folder, **options)`: from a NumPy batch to the loss, updating the weights.
- `inference(workload, folder, **options)`: from a NumPy input to the logits.
- `chain(x, dy, **options)`: y = shrink(dropout(sigmoid(x))), and x's gradient for `dy`.
"""

import importlib
from functools import partial

_MODULES = {
    "onnxgrad": ("ours", {}),
    "torch": ("pytorch", {}),
    "torch.compile": ("pytorch", {"compile": True}),
    "jax": ("xla", {}),
    "onnxruntime-training": ("ort_training", {}),
    "onnxruntime": ("ort", {}),
    "openvino": ("vino", {}),
}
PEERS = [*list(_MODULES)[1:], "dynet"]


def maker(engine, task, **options):
    module, fixed = _MODULES[engine]
    function = getattr(importlib.import_module(f"{__name__}.{module}"), task)
    return partial(function, **fixed, **options)

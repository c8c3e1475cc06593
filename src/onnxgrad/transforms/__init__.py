"""Function transforms: tracing, `grad`, `vmap`, `scan` and `jit`."""

from onnxgrad.transforms.autodiff import backward
from onnxgrad.transforms.batching import vmap
from onnxgrad.transforms.calls import jit
from onnxgrad.transforms.gradients import grad, value_and_grad
from onnxgrad.transforms.loops import scan

__all__ = ["backward", "grad", "jit", "scan", "value_and_grad", "vmap"]

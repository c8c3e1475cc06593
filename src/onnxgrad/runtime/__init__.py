"""Running plans: the arena, the workers, and the caches from graphs to plans."""

from onnxgrad.ops import Tensor
from onnxgrad.runtime.engine import Engine
from onnxgrad.runtime.function import Function
from onnxgrad.runtime.lazy import read

Tensor.reader = staticmethod(read)

__all__ = ["Engine", "Function"]

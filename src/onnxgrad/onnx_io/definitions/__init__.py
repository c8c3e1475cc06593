"""The ONNX ops, a family a file. Importing a family registers it."""

from onnxgrad.onnx_io.definitions import elementwise, layers, reductions, shapes, spatial

__all__ = ["elementwise", "layers", "reductions", "shapes", "spatial"]

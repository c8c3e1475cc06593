"""Optimizers, written as tensor code. Their defaults and formulas are PyTorch's."""

from onnxgrad.optim.base import Optimizer
from onnxgrad.optim.rules import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]

"""Networks defined in Python: `Module`, the usual layers, and their initialisers.

Layers name and lay out their weights as PyTorch's do, and start from the same distributions.
"""

from onnxgrad.nn import init
from onnxgrad.nn.cells import BinaryTreeLSTMCell, ChildSumTreeLSTMCell, GRUCell, LSTMCell, RNNCell
from onnxgrad.nn.dense import Embedding, Linear
from onnxgrad.nn.module import Buffer, Module, Sequential

__all__ = [
    "BinaryTreeLSTMCell",
    "Buffer",
    "ChildSumTreeLSTMCell",
    "Embedding",
    "GRUCell",
    "LSTMCell",
    "Linear",
    "Module",
    "RNNCell",
    "Sequential",
    "init",
]

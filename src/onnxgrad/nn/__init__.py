"""Networks defined in Python: `Module`, the usual layers, and their initialisers.

Layers name and lay out their weights as PyTorch's do, and start from the same distributions.
"""

from onnxgrad.nn import init
from onnxgrad.nn.attention import MultiHeadAttention, TransformerEncoderLayer
from onnxgrad.nn.cells import BinaryTreeLSTMCell, ChildSumTreeLSTMCell, GRUCell, LSTMCell, RNNCell
from onnxgrad.nn.dense import Embedding, Linear
from onnxgrad.nn.module import Buffer, Module, Sequential
from onnxgrad.nn.norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from onnxgrad.nn.recurrent import GRU, LSTM, RNN
from onnxgrad.nn.spatial import (
    AvgPool,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    Conv,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    GlobalAvgPool,
    GlobalMaxPool,
    MaxPool,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from onnxgrad.nn.stateless import (
    GELU,
    BlockDropout,
    Dropout,
    DropoutBatch,
    DropoutDim,
    Flatten,
    ReLU,
    Sigmoid,
    SiLU,
    Tanh,
)

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AvgPool",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm",
    "BinaryTreeLSTMCell",
    "BlockDropout",
    "Buffer",
    "ChildSumTreeLSTMCell",
    "Conv",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dropout",
    "DropoutBatch",
    "DropoutDim",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "InstanceNorm",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "MaxPool",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Module",
    "MultiHeadAttention",
    "RMSNorm",
    "RNNCell",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Tanh",
    "TransformerEncoderLayer",
    "init",
]

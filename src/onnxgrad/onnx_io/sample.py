"""The untrained model that the demo starts from."""

import math

import numpy as np
from onnx import numpy_helper, parser

_GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] logits) <float ratio = {0.25}> {
    conv1 = Conv<pads = [1, 1, 1, 1]>(image, conv1_weight, conv1_bias)
    relu1 = Relu(conv1)
    conv2 = Conv<pads = [1, 1, 1, 1]>(relu1, conv2_weight, conv2_bias)
    relu2 = Relu(conv2)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(relu2)
    flat = Flatten(pooled)
    dropped = Dropout(flat, ratio)
    logits = Gemm<transB = 1>(dropped, head_weight, head_bias)
}
"""
_LAYERS = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "head": (10, 32 * 4 * 4)}


def digit_classifier() -> bytes:
    model, rng = parser.parse_model(_GRAPH), np.random.default_rng(0)
    for layer, shape in _LAYERS.items():
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        for kind, size in (("weight", shape), ("bias", shape[:1])):
            array = rng.uniform(-bound, bound, size).astype(np.float32)
            model.graph.initializer.append(numpy_helper.from_array(array, f"{layer}_{kind}"))
    return bytes(model.SerializeToString())

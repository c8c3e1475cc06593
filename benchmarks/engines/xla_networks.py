"""An export as the JAX function that one would write for it.

Images are channels last, weights lie as Flax has them, and shapes are worked out while tracing.
Only the ops and attributes of the workloads are here.
"""

import itertools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import lax
from onnx import helper, numpy_helper


class Image(NamedTuple):
    pixels: jax.Array  #: Channels last.


def pixels(x):
    return x.pixels if isinstance(x, Image) else x.transpose(0, 2, 3, 1)


def plain(x):
    return x.pixels.transpose(0, 3, 1, 2) if isinstance(x, Image) else x


def module(*arrays):
    """NumPy for what is known while tracing."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def numpy(name):
    return lambda *arrays: getattr(module(*arrays), name)(*arrays)


def dropout(x, ratio, key):
    return jnp.where(jax.random.bernoulli(key, 1 - ratio, x.shape), x / (1 - ratio), 0)


def conv(x, w, b=None, *, strides, pads, group, **_):
    padding = list(zip(pads[:2], pads[2:], strict=True))
    if group == 1:
        layouts = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layouts)
    else:  # Depthwise. XLA's own is many times slower.
        x, y = jnp.pad(x, [(0, 0), *padding, (0, 0)]), 0
        for i, j in itertools.product(*map(range, w.shape[:2])):
            ends = (len(x), x.shape[1] - w.shape[0] + i + 1, x.shape[2] - w.shape[1] + j + 1, group)
            y += lax.slice(x, (0, i, j, 0), ends, (1, *strides, 1)) * w[i, j, 0]
    return y if b is None else y + b


def conv_transpose(x, w, b, *, strides, output_padding=(0, 0), **_):
    """Of windows that do not overlap."""
    y = jnp.einsum("nhwi,iors->nhrwso", x, w)
    y = y.reshape(len(x), x.shape[1] * strides[0], x.shape[2] * strides[1], -1)
    return jnp.pad(y, [(0, 0), *[(0, extra) for extra in output_padding], (0, 0)]) + b


def max_pool(x, *, kernel_shape, strides, pads, **_):
    if kernel_shape == strides == [2, 2] and not any(pads):  # Its gradient is far quicker so.
        rows, columns = x.shape[1] // 2, x.shape[2] // 2
        return x[:, : 2 * rows, : 2 * columns].reshape(len(x), rows, 2, columns, 2, -1).max((2, 4))
    padding = [(0, 0), *zip(pads[:2], pads[2:], strict=True), (0, 0)]
    return lax.reduce_window(x, -np.inf, lax.max, (1, *kernel_shape, 1), (1, *strides, 1), padding)


def normalised(x, axes, epsilon):
    mean = x.mean(axes, keepdims=True)
    variance = (x * x).mean(axes, keepdims=True) - mean**2
    return (x - mean) * lax.rsqrt(variance + epsilon), mean, variance


def batch_norm(x, scale, bias, *running, epsilon, momentum, **_):
    y, *moments = normalised(x, (0, 1, 2), epsilon)
    pairs = zip(running, moments, strict=True)
    return y * scale + bias, *[momentum * old + (1 - momentum) * new.ravel() for old, new in pairs]


def lstm(x, w, r, b, lengths, hidden, cell, **_):
    def advance(state, projected):
        i, o, f, c = jnp.split(projected + state[0] @ turned, 4, -1)
        cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(c)
        hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
        return (hidden, cell), hidden

    turned, projected = r[0].T, x @ w[0].T + b.reshape(2, -1).sum(0)
    return lax.scan(advance, (hidden[0], cell[0]), projected)[1][:, None]


def bicubic_weights(inputs, outputs, a):
    centres = (np.arange(outputs)[:, None] + 0.5) * inputs / outputs - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = abs(taps - centres)
    weights = np.where(d < 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("ot,oti->oi", weights, np.eye(inputs)[taps.clip(0, inputs - 1)]).astype("f4")


def resize(x, region, scales, sizes, *, cubic_coeff_a, **_):
    rows, columns = (bicubic_weights(x.shape[k], sizes[k], cubic_coeff_a) for k in (2, 3))
    return jnp.einsum("nchw,ih,jw->ncij", x, rows, columns)


def sliced(x, starts, ends, axes, steps=None):
    index = [slice(None)] * x.ndim
    for k, axis in enumerate(axes):
        index[axis] = slice(int(starts[k]), int(ends[k]), None if steps is None else int(steps[k]))
    return x[tuple(index)]


def cast(x, *, to):
    return x.astype(jax.dtypes.canonicalize_dtype(helper.tensor_dtype_to_np_dtype(to)))


#: These take and give channels last.
SPATIAL = {
    "BatchNormalization": batch_norm,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "GlobalAveragePool": lambda x: x.mean((1, 2), keepdims=True),
    "MaxPool": max_pool,
}
#: These keep images channels last, if they are given images.
EITHER = {
    "Add": operator.add,
    "Clip": jnp.clip,
    "Concat": lambda *arrays, axis: module(*arrays).concatenate(arrays, axis),
    "Relu": jax.nn.relu,
}
OPS = {
    "And": operator.and_,
    "Cast": cast,
    "Constant": lambda value: value,
    "ConstantOfShape": lambda shape, value: np.full(shape, value[0]),
    "Div": lambda a, b: a // b if a.dtype.kind == "i" else a / b,
    "Dropout": lambda x, ratio, *_, key: dropout(x, ratio, key) if ratio else x,
    "Equal": operator.eq,
    "Erf": lax.erf,
    "Expand": lambda x, shape: module(x).broadcast_to(x, np.broadcast_shapes(x.shape, shape)),
    "Flatten": lambda x, axis: x.reshape(np.prod(x.shape[:axis]), -1),
    "Gather": lambda x, places, axis=0: module(x, places).take(x, places, axis),
    "Gemm": lambda x, w, b, **_: x @ w + b,
    "IsNaN": numpy("isnan"),
    "LSTM": lstm,
    "LayerNormalization": lambda x, g, b, axis, epsilon: normalised(x, axis, epsilon)[0] * g + b,
    "LessOrEqual": operator.le,
    "MatMul": operator.matmul,
    "Mul": operator.mul,
    "Pow": lambda x, power: x ** (int(power) if power % 1 == 0 else power),
    "Range": np.arange,
    "ReduceMean": lambda x, axes, keepdims: x.mean(tuple(axes), keepdims=bool(keepdims)),
    "Reshape": lambda x, shape, **_: x.reshape([n or x.shape[k] for k, n in enumerate(shape)]),
    "Resize": resize,
    "Shape": lambda x: np.array(x.shape),
    "Sigmoid": jax.nn.sigmoid,
    "Slice": sliced,
    "Softmax": jax.nn.softmax,
    "Split": lambda x, sizes, axis: tuple(jnp.split(x, np.cumsum(sizes)[:-1], axis)),
    "Sqrt": numpy("sqrt"),
    "Squeeze": lambda x, axes: x.squeeze(tuple(axes)),
    "Tanh": jnp.tanh,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Unsqueeze": lambda x, axes: module(x).expand_dims(x, tuple(axes)),
    "Where": numpy("where"),
    **EITHER,
}


def attributes_of(node):
    values = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    return {
        name: numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
        for name, x in values.items()
    }


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def apply(kind, inputs, attributes):
    if kind in SPATIAL:
        first, *rest = as_tuple(SPATIAL[kind](pixels(inputs[0]), *inputs[1:], **attributes))
        return Image(first), *rest
    if kind in EITHER and isinstance(inputs[0], Image):
        arrays = [pixels(x) if isinstance(x, Image) else x for x in inputs]
        return (Image(EITHER[kind](*arrays, **dict.fromkeys(attributes, -1))),)
    return as_tuple(OPS[kind](*map(plain, inputs), **attributes))


class Network:
    def __init__(self, path):
        graph = onnx.load(path).graph
        self.weights = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        self.statistics, self._updates, self._nodes = {}, {}, []
        for node in graph.node:
            kind, attributes = node.op_type, attributes_of(node)
            self._nodes.append((kind, list(node.input), list(node.output), attributes))
            if kind == "Conv":
                self.weights[node.input[1]] = self.weights[node.input[1]].transpose(2, 3, 1, 0)
            elif attributes.get("transB"):
                self.weights[node.input[1]] = self.weights[node.input[1]].T
            elif kind == "BatchNormalization":
                self.statistics |= {name: self.weights.pop(name) for name in node.input[3:]}
                self._updates |= dict(zip(node.input[3:], node.output[1:], strict=True))

    def __call__(self, weights, statistics, x, key):
        """The logits, with their classes last, and the new running statistics."""
        values = {"": None, "x": x, **weights, **statistics}
        for number, (kind, inputs, outputs, attributes) in enumerate(self._nodes):
            if kind == "Dropout":
                attributes = {"key": jax.random.fold_in(key, number)}
            results = apply(kind, [values[name] for name in inputs], attributes)
            values.update(zip(outputs, results, strict=False))
        logits = values["logits"]
        logits = logits.pixels if isinstance(logits, Image) else logits
        return logits, {name: values[new] for name, new in self._updates.items()}

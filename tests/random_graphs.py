"""Seeded random programs: views, broadcasts, shared values, reductions, products, dropouts."""

import random

import numpy as np

import onnxgrad as og
from onnxgrad.ir import hint

EXTENTS = [1, 1, 2, 3, 3, 4, 5, 7, 16, 17, 33, 70]
MAX_SIZE = 60_000


def random_inputs(seed):
    rng = random.Random(seed)
    extents = rng.choices(EXTENTS, k=3) + ([0] if rng.random() < 0.1 else [])
    shapes = [rng.choices(extents, k=rng.choice([1, 2, 2, 3, 3, 4])) for _ in range(3)]
    shapes = [shape if np.prod(shape) <= MAX_SIZE else shape[:2] for shape in shapes]
    return [np.random.default_rng([seed, n]).normal(size=s) for n, s in enumerate(shapes)]


def random_program(seed, length=14):
    """A function of tensors. It makes the same choices for the same shapes."""

    def program(*inputs):
        rng, values = random.Random(seed), list(inputs)
        with og.training(seed=seed):
            while len(values) < len(inputs) + length:
                x = rng.choice(values[-3:] if rng.random() < 0.7 else values)
                y = rng.choice(STEPS)(rng, x if x.ndim else x[None], values)
                if hint(y.size) <= MAX_SIZE and y.ndim <= 5:
                    values.append(y)
        return [values[-1], *rng.sample(values, 3)]

    return program


def with_gradients(program):
    def loss(*xs):
        results = program(*xs)
        return sum(og.sin(y).sum() for y in results), results

    return lambda *xs: og.grad(loss, range(len(xs)), has_aux=True)(*xs)


def _fitted(rng, values, shape):
    """Some earlier value, cut, repeated and turned until it has `shape`."""
    y = rng.choice(values)
    if [hint(n) for n in y.shape] == [hint(n) for n in shape]:
        return y
    y = og.transpose(y, rng.sample(range(y.ndim), y.ndim))
    while y.ndim > len(shape):
        y = y.sum(rng.randrange(y.ndim)) * 0.3
    y = y.reshape((1,) * (len(shape) - y.ndim) + y.shape)
    for axis, extent in enumerate(shape):
        if y.shape[axis] > extent:
            y = y[(slice(None),) * axis + (slice(extent),)]
        elif y.shape[axis] < extent and y.shape[axis] != 1:
            y = y.sum(axis, keepdims=True) * 0.3
    return og.broadcast_to(y, shape)


def _axes(rng, x):
    return rng.sample(range(x.ndim), rng.randint(1, x.ndim))


def unary(rng, x, values):
    return rng.choice(
        [og.sigmoid, og.tanh, og.gelu, og.sin, og.negative, og.silu, lambda x: x * 0.5 + 1]
    )(x)


def binary(rng, x, values):
    y = _fitted(rng, values, x.shape)
    return rng.choice(
        [og.add, og.subtract, lambda a, b: a * og.tanh(b), lambda a, b: a / (2 + b * b)]
    )(x, y)


def transpose(rng, x, values):
    return og.transpose(x, rng.sample(range(x.ndim), x.ndim))


def reshape(rng, x, values):
    shape, axis = list(x.shape), rng.randrange(x.ndim)
    if axis and rng.random() < 0.6:
        shape[axis - 1 : axis + 1] = [shape[axis - 1] * shape[axis]]
    else:
        factor = next((n for n in (2, 3, 5) if shape[axis] % n == 0), 1)
        shape[axis : axis + 1] = rng.sample([factor, shape[axis] // factor], 2)
    return x.reshape(shape)


def cut(rng, x, values):
    choices = [slice(None), slice(1, None), slice(None, None, 2), slice(None, None, -1), slice(-2)]
    return x[tuple(rng.choices(choices, [4, 1, 1, 1, 0.3], k=x.ndim))]


def grow(rng, x, values):
    if rng.random() < 0.5:
        return og.pad(x, [(rng.randrange(2), rng.randrange(3)) for _ in x.shape], 0.5)
    return og.concatenate([x, _fitted(rng, values, x.shape)], rng.randrange(x.ndim))


def reduce(rng, x, values):
    axes = _axes(rng, x)
    if x.size == 0:
        return x.sum(axes)
    y = rng.choice([og.mean, og.mean, og.max, og.min])(x, axes, keepdims=True)
    return rng.choice([lambda: y, lambda: y.squeeze(axes), lambda: x - y, lambda: og.tanh(y) * x])()


def normalise(rng, x, values):
    axis = rng.choice([-1, -1, _axes(rng, x)])
    return og.softmax(x, axis) if rng.random() < 0.5 else og.layer_norm(x, axis=axis, epsilon=0.1)


def product(rng, x, values):
    stack = x.shape[:-2] if rng.random() < 0.5 else ()
    return x @ _fitted(rng, values, (*stack, x.shape[-1], rng.choice(EXTENTS))) * 0.2


def drop(rng, x, values):
    return og.dropout(x, 0.3, [rng.choice([1, n, n, n]) for n in x.shape])


def gather(rng, x, values):
    axis = rng.randrange(x.ndim)
    return og.take(x, np.array(rng.choices([0, -1], k=5)), axis) if x.shape[axis] else x


def slide(rng, x, values):
    if x.ndim < 3 or x.size == 0:
        return x
    window = {"stride": rng.choice([1, 2]), "padding": 1}
    if rng.random() < 0.4:
        return og.average_pool(x, 3, **window)
    if rng.random() < 0.3:
        filters = _fitted(rng, values, (x.shape[1], 1, *rng.choices([2, 3], k=x.ndim - 2)))
        return og.conv(x, filters, **window, groups=int(x.shape[1])) * 0.2
    shape = (rng.choice([1, 4, 17]), x.shape[1], *rng.choices([1, 2, 3], k=x.ndim - 2))
    return og.conv(x, _fitted(rng, values, shape), **window) * 0.2


def loop(rng, x, values):
    weight = _fitted(rng, values, x.shape[1:])

    def step(state, item):
        return og.tanh(state * weight + og.dropout(item)), state

    return og.scan(step, weight, x, reverse=rng.random() < 0.5)[1]


STEPS = [
    unary,
    unary,
    binary,
    binary,
    binary,
    transpose,
    transpose,
    reshape,
    cut,
    grow,
    reduce,
    reduce,
]
STEPS += [normalise, product, product, drop, gather, slide, loop]

"""One table of cases for the value, gradient, batching and target tests.

Each names an independent NumPy reference, where NumPy has one.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

import onnxgrad as og
from onnxgrad import ops
from onnxgrad.ops import transcendental
from onnxgrad.ops.determinant import det
from onnxgrad.ops.einsum import einsum
from onnxgrad.ops.fourier import fft, inverse_fft
from onnxgrad.ops.scattering import scatter
from onnxgrad.ops.sorting import top_k
from onnxgrad.transforms.prefixes import accumulate

ROWS = np.array([[3, 0], [-1, 3], [2, 2]])
ALONG = np.array([[2, 0, 1, 1, 0], [1, 1, 1, 2, 0]])


@dataclass
class Case:
    name: str
    function: object
    shapes: list
    reference: object = None
    positive: bool = False

    def arrays(self, dtype, seed=0):
        rng = np.random.default_rng(seed)
        arrays = [rng.normal(size=shape) for shape in self.shapes]
        return [np.array(abs(x) + 0.3 if self.positive else x, dtype) for x in arrays]


def like_numpy(name, shapes, *args, positive=False, **options):
    """For a function that has NumPy's name and signature."""

    def through(module):
        return lambda *xs: getattr(module, name)(*xs, *args, **options)

    return Case(
        f"{name}{shapes}{args or ''}{options or ''}", through(og), shapes, through(np), positive
    )


def expression(name, function, shapes, positive=False):
    """For code that means the same on tensors and on arrays."""
    return Case(name, function, shapes, function, positive)


def seeded(function):
    def run(*xs):
        with og.training(seed=3):
            return function(*xs)

    return run


def np_softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def np_layer_norm(x, scale, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias


def recurrence(h, xs, w, reverse=False):
    last, all_steps = og.scan(lambda h, x: (og.tanh(h @ w + x),) * 2, h, xs, reverse=reverse)
    return all_steps + last


def np_recurrence(h, xs, w):
    steps = [h := np.tanh(h @ w + x) for x in xs]
    return np.stack(steps) + h


def nested_loops(xs, w):
    def outer(total, row):
        inner, _ = og.scan(lambda state, x: (og.sin(state * w + x), None), total, row)
        return inner, inner * 2

    return og.scan(outer, og.zeros_like(w), xs)[1]


def swapping_loop(a, b):
    (a, b), firsts = og.scan(
        lambda state, _: ((state[1], state[0] * 0.5), state[0]), (a, b), length=3
    )
    return firsts + a - b


def elementary(name, reference, into_domain=lambda x: x):
    function = getattr(transcendental, name)
    return Case(name, lambda x: function(into_domain(x)), TAIL, lambda x: reference(into_domain(x)))


def np_spectrum(x):
    spectrum = np.fft.rfft(x[..., 0], 9)
    return np.stack([spectrum.real, spectrum.imag], -1)


def scattered(reduction):
    """Its values are checked against onnxruntime."""

    def write(x, updates):
        return scatter(x, og.tensor(ALONG), updates, 1, reduction)

    return Case(f"scatter {reduction}", write, [(2, 4), (2, 5)])


np_erf = np.vectorize(math.erf)
TAIL = [(3, 37)]  # Leaves a vector tail on every target.

CASES = [
    *[like_numpy(name, TAIL) for name in ("abs", "exp", "tanh", "sin", "cos", "negative")],
    *[like_numpy(name, TAIL) for name in ("floor", "ceil", "rint", "sign")],
    *[like_numpy(name, TAIL, positive=True) for name in ("log", "log1p", "sqrt")],
    *[like_numpy(name, [(2, 1, 70), (3, 1)]) for name in ("add", "subtract", "multiply")],
    *[like_numpy(name, [(5, 19), (19,)]) for name in ("maximum", "minimum")],
    like_numpy("divide", [(4, 9), (4, 1)], positive=True),
    like_numpy("power", [(4, 9), (9,)], positive=True),
    like_numpy("clip", TAIL, -0.5, 0.7),
    expression("powers", lambda x: x**3 + x**-2 + x**0.5 + x**0 + 2**x, TAIL, positive=True),
    expression("mod", lambda a, b: (a - 1) % b + a // b, [(4, 9), (9,)], positive=True),
    expression("scalars", lambda a, b: a * b + 1, [(), ()]),
    Case(
        "where",
        lambda a, b: og.where((a > b) & ~(b <= 0) | (a == 9), a, b * 2),
        TAIL * 2,
        lambda a, b: np.where((a > b) & (b > 0), a, b * 2),
    ),
    *[elementary(name, getattr(np, name)) for name in ("expm1", "sinh", "cosh")],
    *[elementary(f"a{name}", getattr(np, f"arc{name}")) for name in ("tan", "sinh")],
    *[
        elementary(f"a{name}", getattr(np, f"arc{name}"), lambda x: x / 5)
        for name in ("sin", "cos", "tanh")
    ],
    elementary("tan", np.tan, lambda x: x / 4),
    elementary("acosh", np.arccosh, lambda x: x * x + 1.5),
    Case("erf", lambda x: og.erf(x * 2), TAIL, lambda x: np_erf(x * 2)),
    Case("sigmoid", og.sigmoid, TAIL, lambda x: 1 / (1 + np.exp(-x))),
    Case("relu", og.relu, TAIL, lambda x: np.maximum(x, 0)),
    Case("leaky_relu", og.leaky_relu, TAIL, lambda x: np.maximum(x, x / 100)),
    Case("softplus", og.softplus, TAIL, lambda x: np.log1p(np.exp(x))),
    Case("silu", og.silu, TAIL, lambda x: x / (1 + np.exp(-x))),
    Case("gelu", og.gelu, TAIL, lambda x: x * (1 + np_erf(x / math.sqrt(2))) / 2),
    Case(
        "tanh gelu",
        partial(og.gelu, approximate="tanh"),
        TAIL,
        lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    ),
    Case(
        "shrink",
        partial(og.shrink, lambd=0.4, bias=0.1),
        TAIL,
        lambda x: (abs(x) > 0.4) * (x - 0.1 * np.sign(x)),
    ),
    Case("dropout", seeded(partial(og.dropout, ratio=0.3)), [(3, 70)]),
    Case("dropout at odd offsets", seeded(lambda x: og.dropout(x) + x[0]), [(3, 71)]),
    Case("dropout transposed", seeded(lambda x: og.dropout(x.T).T), [(18, 20)]),
    Case("dropout_dim", seeded(partial(og.dropout_dim, axis=1, ratio=0.5)), [(3, 4, 18)]),
    like_numpy("transpose", [(2, 3, 5)], (1, 2, 0)),  # Not its own inverse.
    like_numpy("reshape", [(4, 6)], (3, -1, 2)),
    like_numpy("flip", [(4, 21)], 1),
    like_numpy("broadcast_to", [(3, 1)], (2, 3, 5)),
    like_numpy("pad", [(3, 18)], [(1, 0), (2, 3)]),
    expression("merging a transpose", lambda x: x.transpose(1, 0, 2).reshape(3, -1), [(2, 3, 5)]),
    expression("slices", lambda x: x[1:, None, ::-2, -3:][..., 1], [(3, 7, 5)]),
    expression("rows", lambda x: x[ROWS], [(4, 19)]),
    expression("columns", lambda x: x[:, ROWS], [(19, 4)]),
    expression("elements", lambda x: x[ROWS], [(4,)]),
    expression("arrays apart", lambda x: x[ROWS, :, 1], [(4, 3, 2)]),
    like_numpy("take_along_axis", [(3, 5)], ALONG, 0),
    like_numpy("take_along_axis", [(2, 3)], ALONG, 1),
    Case(
        "concatenate",
        lambda a, b: og.concatenate([a * 2, b, a], 1),
        [(3, 2), (3, 17)],
        lambda a, b: np.concatenate([a * 2, b, a], 1),
    ),
    Case(
        "stack",
        lambda a, b: og.stack([a * b, a * b, b]),
        TAIL * 2,
        lambda a, b: np.stack([a * b, a * b, b]),
    ),
    *[
        like_numpy(name, [(3, 5, 70)], axis)
        for name in ("sum", "max")
        for axis in (0, 1, 2, (0, 2), None)
    ],
    like_numpy("mean", [(300, 20)], 0),  # Summed in parts.
    like_numpy("mean", [(2, 40000)], 1),
    like_numpy("min", [(3, 37)], 1, keepdims=True),
    like_numpy("prod", [(3, 5)], 1),
    like_numpy("sum", [(3, 0)], 1),
    like_numpy("argmax", [(3, 37)], 1),
    like_numpy("argmin", [(5, 19)], 0),
    Case("softmax", og.softmax, [(3, 17)], np_softmax),
    Case(
        "softmax of columns", partial(og.softmax, axis=1), [(2, 5, 19)], partial(np_softmax, axis=1)
    ),
    Case("log_softmax", og.log_softmax, [(3, 70)], lambda x: np.log(np_softmax(x))),
    Case("layer_norm", og.layer_norm, [(2, 3, 70), (70,), (70,)], np_layer_norm),
    Case(
        "rms_norm",
        og.rms_norm,
        [(3, 37), (37,)],
        lambda x, s: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * s,
    ),
    Case(
        "batch norm",
        partial(ops.standardize, axis=(0, 2)),
        [(9, 4, 18)],
        lambda x: (
            (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 1e-5)
        ),
    ),
    Case(
        "cross_entropy",
        lambda x: og.cross_entropy(x, ALONG),
        [(2, 3, 5)],
        lambda x: -np.take_along_axis(np.log(np_softmax(x, 1)), ALONG[:, None], 1).mean(),
    ),
    Case("det", det, [(2, 3, 3)], np.linalg.det),
    Case(
        "einsum",
        partial(einsum, "iij,kj,k"),
        [(3, 3, 4), (5, 4), (5,)],
        partial(np.einsum, "iij,kj,k"),
    ),
    Case("fft", partial(fft, length=9, onesided=True), [(2, 7, 1)], np_spectrum),
    Case("fft and back", lambda x: inverse_fft(fft(x, 6), 6), [(2, 6, 2)], lambda x: x),
    Case("top_k", lambda x: top_k(x, 4)[0], TAIL, lambda x: -np.sort(-x)[:, :4]),
    Case(
        "column sums",
        partial(accumulate, ops.add, 0, axis=0),
        [(70, 2)],
        partial(np.cumsum, axis=0),
    ),
    Case("cumsum", partial(accumulate, ops.add, 0, axis=1), [(2, 70)], partial(np.cumsum, axis=1)),
    *map(scattered, ("none", "add", "mul", "max", "mean")),
    Case("mse", og.mse, TAIL * 2, lambda a, b: ((a - b) ** 2).mean()),
    *[
        like_numpy("matmul", shapes)
        for shapes in (
            [(13, 37), (37, 83)],
            [(7, 600), (600, 5)],  # Deeper than one block.
            [(1, 9), (9, 64)],
            [(9, 7), (7, 1)],
            [(9,), (9,)],
            [(4, 1), (1, 5)],
            [(4, 0), (0, 5)],
            [(2, 3, 5, 7), (7, 18)],
            [(2, 1, 5, 7), (3, 7, 4)],
        )
    ],
    expression(
        "product with an epilogue",
        lambda a, b, c: abs(a @ b.T + c) * (a @ b.T),
        [(15, 21), (70, 21), (70,)],
    ),
    expression(
        "heads",
        lambda q, k: (
            (q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1))
            .transpose(0, 2, 1, 3)
            .reshape(2, 5, -1)
        ),
        [(2, 5, 3, 4), (2, 7, 3, 4)],
    ),
    expression("strided factors", lambda a, b: a[::2, ::-1] @ b[:, ::3], [(9, 6), (6, 20)]),
    # Values of these are checked against onnxruntime.
    Case("conv", partial(og.conv, padding=1), [(2, 3, 6, 7), (18, 3, 3, 3), (18,)]),
    Case(
        "strided conv",
        partial(og.conv, stride=2, padding=[(1, 2), (0, 1)]),
        [(2, 5, 8, 7), (4, 5, 3, 2)],
    ),
    Case("pointwise conv", partial(og.conv, stride=2), [(2, 5, 5, 4), (7, 5, 1, 1)]),
    Case("grouped conv", partial(og.conv, groups=2, dilation=2, padding=3), [(2, 4, 6), (6, 2, 2)]),
    Case("depthwise conv", partial(og.conv, groups=5, padding=1), [(2, 5, 4, 5), (5, 1, 3, 3)]),
    Case("3-d conv", og.conv, [(1, 2, 3, 4, 3), (3, 2, 2, 2, 2)]),
    Case("max_pool", partial(og.max_pool, size=3, stride=2, padding=1), [(2, 18, 7, 6)]),
    Case("disjoint max_pool", partial(og.max_pool, size=2), [(2, 3, 5, 6)]),
    Case(
        "average_pool",
        partial(og.average_pool, size=3, stride=1, padding=1, count_padding=False),
        [(1, 1, 5, 6)],
    ),
    Case("scan", recurrence, [(2, 5), (4, 2, 5), (5, 5)], np_recurrence),
    Case(
        "reverse scan",
        partial(recurrence, reverse=True),
        [(2, 5), (4, 2, 5), (5, 5)],
        lambda h, xs, w: np_recurrence(h, xs[::-1], w)[::-1],
    ),
    Case("nested scans", nested_loops, [(3, 2, 5), (5,)]),
    Case("scan that swaps", swapping_loop, [(5,), (5,)]),
]

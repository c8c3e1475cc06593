"""Elementary functions, norms, linear algebra, running totals and signals."""

import numpy as np

from onnx_cases import Case, Fed, floats, ints, uniform

X, IMAGE = (3, 19), (2, 4, 5, 6)
SIGNAL = (2, 12, 3)


def unsigned(*values):
    return Fed(np.array(values, np.uint8))


def einsum(equation, *shapes):
    def judge(*xs):
        return np.einsum(equation, *[x.astype("f8") for x in xs]).astype("f4")

    return Case("Einsum", list(shapes), {"equation": equation}, judge=judge)


def exclusive_reverse_product(x, axis):
    return np.cumprod(np.c_[np.ones(len(x), "f4"), x[:, :0:-1]], 1)[:, ::-1]


def groups_of_two(x, scale, bias):
    rows = x.reshape(2, 2, -1)
    y = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    return (y * scale[:, None] + bias[:, None]).reshape(x.shape)


def inverse_real_fft(x, length, axis):
    return np.fft.irfft(x[..., 0] + 1j * x[..., 1], length, axis)[..., None]


CASES = [
    *[
        Case(op, [uniform(-0.95, 0.95, *X)], opset=v)
        for op in ("Acos", "Asin", "Atanh", "Tan")
        for v in (9, 22)
    ],
    *[Case(op, [X], opset=v) for op in ("Asinh", "Atan", "Cosh", "Sinh") for v in (9, 22)],
    Case("Acosh", [uniform(1.1, 9, *X)]),
    Case("Expm1", [X], opset=29, judge=np.expm1),
    Case("Log1p", [uniform(-0.9, 9, *X)], opset=29, judge=np.log1p),
    *[
        Case("BitShift", [unsigned(1, 200, 255), unsigned(7, 1, 0)], {"direction": way}, 11)
        for way in ("LEFT", "RIGHT")
    ],
    *[Case("Hardmax", [IMAGE], {"axis": -2}, v, smooth=False) for v in (11, 13)],
    Case("Hardmax", [Fed(floats([3, 3, 1], [0, 2, 2]))], opset=7, smooth=False),
    *[Case("LpNormalization", [IMAGE], {"p": p, "axis": 1}, 7) for p in (1, 2)],
    Case("MeanVarianceNormalization", [IMAGE], opset=9),
    Case("MeanVarianceNormalization", [IMAGE], {"axes": [1, 3]}),
    Case("LRN", [IMAGE], {"size": 3, "alpha": 0.7, "beta": 0.6, "bias": 1.5}, 7),
    Case("LRN", [(2, 5, 3)], {"size": 4, "alpha": 0.7}, judge="reference"),
    Case("GroupNormalization", [IMAGE, (2,), (2,)], {"num_groups": 2}, 18, judge=groups_of_two),
    Case("Gemm", [(2, 5, 3), (5, 4)], {"transA": 1}, 29, judge=lambda a, b: a.swapaxes(1, 2) @ b),
    Case("Einsum", [(2, 3, 5), (2, 5, 4)], {"equation": "bij, bjk -> bik"}, 12),
    einsum("jA,ij", (3, 4), (5, 3)),
    einsum("...ii->...i", (2, 4, 4)),
    einsum("iji", (3, 2, 3)),
    einsum("iiij,j->i", (3, 3, 3, 2), (2,)),
    einsum("...ij,...jk", (2, 1, 3, 4), (5, 4, 2)),
    einsum("i...j,j->...i", (2, 3, 4, 5), (1,)),
    einsum("i,j,->ji", (3,), (4,), ()),
    einsum("ab,cd,bc,be,x->da", (2, 3), (4, 5), (3, 4), (3, 2), (6,)),
    Case("EyeLike", [X], {"k": 2}, 9),
    Case("EyeLike", [(4, 3)], {"k": -1, "dtype": 7}),
    Case("Det", [(2, 3, 4, 4)], opset=11),
    Case("Det", [Fed(floats([1, 2], [2, 4]))]),  # Singular, yet with a gradient.
    *[
        Case("CumSum", [shape, np.int64(-1)], {"exclusive": exclusive, "reverse": reverse}, v)
        for shape, v in ((X, 11), ((2, 131), 22))
        for exclusive in (0, 1)
        for reverse in (0, 1)
    ],
    Case("CumSum", [Fed(np.arange(9000).reshape(-1, 2)), np.int32(0)]),  # Three levels of blocks.
    Case("CumSum", [(1, 3), np.int64(0)], {"exclusive": 1}),
    Case("CumProd", [uniform(0.8, 1.2, 70, 2), np.int64(0)], opset=26, judge=np.cumprod),
    Case(
        "CumProd",
        [Fed(floats([2, 0, 3, 4], [5, 0, 0, 2])), np.int64(1)],
        {"exclusive": 1, "reverse": 1},
        26,
        judge=exclusive_reverse_product,
    ),
    *[
        Case("LogCumSumExp", [x], opset=29, judge=np.logaddexp.accumulate)
        for x in (X, (131, 2), Fed(floats(1, 1, 900, -900)))
    ],
    *[
        Case("DFT", [(*SIGNAL, parts), length], {"axis": 1, "inverse": inverse}, 17)
        for parts, inverse, length in (
            (1, 0, None),
            (2, 0, np.int64(16)),
            (2, 1, np.int64(8)),
            (1, 1, None),
        )
    ],
    Case("DFT", [(*SIGNAL, 1), np.int64(15), np.int64(-3)], {"onesided": 1}),
    *[
        Case(
            "DFT",
            [(2, 5, 2), np.int64(length), np.int64(1)],
            {"onesided": 1, "inverse": 1},
            judge=inverse_real_fft,
        )
        for length in (5, 8, 9, 14)
    ],
    Case("STFT", [(2, 40, 1), np.int64(3), (8,)]),
    Case("STFT", [(1, 40, 2), np.int64(9), None, np.int64(8)], {"onesided": 0}),
    *[
        Case(f"{name}Window", [Fed(np.int64(11))], {"periodic": periodic})
        for name in ("Hann", "Hamming", "Blackman")
        for periodic in (0, 1)
    ],
    Case("MelWeightMatrix", [*ints(40, 400, 16000), *floats(20, 7600)]),
]

"""Print the polynomial coefficients of `onnxgrad.codegen.formulas.erf`. Needs mpmath."""

import mpmath as mp

mp.mp.dps = 60


def fit(function, weight, low, high, terms):
    """Weighted least squares on Chebyshev nodes, constant term first."""
    count = 8 * terms
    nodes = [
        (low + high) / 2 + (high - low) / 2 * mp.cos(mp.pi * (i + 0.5) / count)
        for i in range(count)
    ]
    rows = mp.matrix([[weight(x) * x**power for power in range(terms)] for x in nodes])
    solution, _ = mp.qr_solve(rows, mp.matrix([weight(x) * function(x) for x in nodes]))
    return [float(c) for c in solution]


def erf_over_x(square):
    return mp.erf(mp.sqrt(square)) / mp.sqrt(square)


for name, near, far, limit in [("float32", 7, 7, 4), ("float64", 12, 19, 6)]:
    print(name, "near", fit(erf_over_x, lambda _: 1, 0, 1, near))
    print(
        name,
        "far",
        fit(lambda t: mp.log(mp.erfc(t + 1)), lambda t: mp.erfc(t + 1), 0, limit - 1, far),
    )

"""Checking the numbers that users set."""

import math
from numbers import Integral, Real

from onnxgrad.errors import ArgumentError


def check_range(
    name: str, value: object, below: float = math.inf, *, most: float = math.inf
) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < below or float(value) > most:
        limit = f" and below {below}" * (below < math.inf)
        limit += f" and at most {most}" * (most < math.inf)
        raise ArgumentError(f"{name} must be a number, at least 0{limit}, not {value!r}")
    return float(value)


def check_positive(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ArgumentError(f"{name} must be a number above 0, not {value!r}")
    return float(value)


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ArgumentError(f"{name} is a positive integer, not {value!r}")

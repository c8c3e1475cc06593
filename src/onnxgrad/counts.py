"""Checking the counts that users set."""

from numbers import Integral

from onnxgrad.errors import ArgumentError


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise ArgumentError(f"{name} is a positive integer, not {value!r}")

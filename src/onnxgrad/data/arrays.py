"""Examples as rows of named arrays."""

from collections.abc import Iterator, Mapping

import numpy as np

from onnxgrad.dtypes import Array
from onnxgrad.errors import ArgumentError, InputError


def check_count(name: str, value: object) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ArgumentError(f"{name} is a positive integer, not {value!r}")


class Examples:
    """An array with no axes is a setting, and goes with every batch."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        if other := next((x for x in arrays if not isinstance(arrays[x], np.ndarray)), None):
            raise InputError(
                f"{other!r} is no array of numbers to cut in batches; use Trainer.step"
            )
        self.arrays = arrays
        lengths = {name: len(array) for name, array in arrays.items() if array.ndim}
        if len(set(lengths.values())) > 1:
            shown = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
            raise InputError(f"every array needs one row for each example, but {shown}")
        self.count = max(lengths.values(), default=0)
        if not self.count:
            raise InputError("the data has no examples")

    def batch_count(self, size: int) -> int:
        check_count("batch_size", size)
        return -(-self.count // size)

    def batches(
        self, size: int, shuffle: np.random.Generator | None = None
    ) -> Iterator[tuple[dict[str, Array], int]]:
        """Each batch and its number of examples. The last may be short."""
        order = np.arange(self.count) if shuffle is None else shuffle.permutation(self.count)
        for number in range(self.batch_count(size)):
            rows = order[number * size : (number + 1) * size]
            yield (
                {name: x.take(rows, 0) if x.ndim else x for name, x in self.arrays.items()},
                len(rows),
            )

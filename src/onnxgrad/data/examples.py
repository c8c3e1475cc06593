"""Examples that can be taken in any order: the rows of named columns."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxgrad.data.dataset import (
    Counted,
    Dataset,
    Seed,
    check_count,
    digest,
    generator,
    split_positions,
)
from onnxgrad.data.prefetching import prefetched
from onnxgrad.dtypes import Array
from onnxgrad.errors import InputError

#: How many batches' examples are sorted by length together. More pads less, but mixes less.
_POOL = 50


class Column(ABC):
    """Examples that become arrays only a batch at a time, such as pictures and texts."""

    #: Each example's length, if a batch is padded to its longest.
    lengths: Array | None = None
    #: Whether a batch takes so long to make that another thread should do it.
    slow = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Array) -> dict[str, Array]:
        """A batch's entries, by name."""

    @abstractmethod
    def digest(self) -> str: ...


class Examples(Dataset):
    """An array with no axes is a setting, and goes with every batch.

    The arrays may be `numpy.memmap`s: only a batch's rows are read.
    """

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = {name: _as_column(name, x) for name, x in columns.items()}
        counts = {
            name: len(x) for name, x in self.columns.items() if isinstance(x, Column) or x.ndim
        }
        if len(set(counts.values())) > 1:
            shown = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
            raise InputError(f"every array needs one row for each example, but {shown}")
        if not any(counts.values()):
            raise InputError("the data has no examples")
        #: The rows of the columns that these examples are.
        self.rows: Array = np.arange(max(counts.values()))
        lazy = [x for x in self.columns.values() if isinstance(x, Column)]
        self._lengths = next((x.lengths for x in lazy if x.lengths is not None), None)
        self._slow = any(x.slow for x in lazy)

    def __len__(self) -> int:
        return len(self.rows)

    def batch_count(self, size: int) -> int:
        check_count("batch_size", size)
        return -(-len(self) // size)

    def batches(self, size: int, seed: Seed | None = None, start: int = 0) -> Iterator[Counted]:
        """Shuffled texts are batched with others of about their length. The last may be short."""
        count = self.batch_count(size)
        order = self.rows if seed is None else self._shuffled(size, generator(seed))
        made = (self._take(order[n * size : (n + 1) * size]) for n in range(start, count))
        return prefetched(made) if self._slow and count - start > 1 else made

    def _shuffled(self, size: int, random: np.random.Generator) -> Array:
        order = random.permutation(self.rows)
        if self._lengths is None:
            return order
        whole, rest = np.split(order, [len(order) // size * size])
        pools = np.arange(len(whole)) // (_POOL * size)
        alike = whole[np.lexsort((self._lengths[whole], pools))].reshape(-1, size)
        return np.concatenate([random.permutation(alike).ravel(), rest])

    def _take(self, rows: Array) -> Counted:
        batch: dict[str, Array] = {}
        for name, x in self.columns.items():
            if isinstance(x, Column):
                batch |= x.take(rows)
            else:  # `take` is the quicker, but would first copy all of a strided array.
                batch[name] = (
                    x if not x.ndim else x.take(rows, 0) if x.flags.c_contiguous else x[rows]
                )
        return batch, len(rows)

    def subset(self, positions: Array | slice) -> Examples:
        """Some of the examples, in the order given. Nothing is copied."""
        chosen = copy.copy(self)
        chosen.rows = self.rows[positions]
        return chosen

    def by_length(self) -> Examples:
        """The same examples, in the order that needs the least padding: the longest first."""
        if self._lengths is None:
            return self
        return self.subset(np.argsort(-self._lengths[self.rows], kind="stable"))

    def split(self, fraction: float, seed: Seed = 0) -> tuple[Examples, Examples]:
        kept, held = split_positions(len(self), fraction, seed)
        return self.subset(kept), self.subset(held).by_length()

    def fingerprint(self) -> dict[str, str]:
        found = {
            name: x.digest() if isinstance(x, Column) else digest([x])
            for name, x in self.columns.items()
        }
        return found | {"the choice of rows": digest([self.rows])}


def _as_column(name: str, data: Any) -> Array | Column:
    if isinstance(data, Column):
        return data
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise InputError(f"{name!r} is not a rectangular array: {error}") from None
    if array.dtype.hasobject and not array.ndim:
        raise InputError(f"{name!r} is no array of numbers to cut in batches; use Trainer.step")
    return array

"""Making the next batch while this one is trained on."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetched(items: Iterable[T]) -> Iterator[T]:
    """The same items, each made on another thread while the one before it is in use."""
    source = iter(items)

    def fetch() -> list[T]:
        return next(([item] for item in source), [])

    with ThreadPoolExecutor(1, "onnxgrad-data") as thread:
        coming = thread.submit(fetch)
        while ready := coming.result():
            coming = thread.submit(fetch)
            yield ready[0]

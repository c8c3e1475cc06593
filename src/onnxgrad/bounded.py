"""A cache that forgets what was used least recently."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(Generic[K, V]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[K, V] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        """It takes no lock: each step is atomic, and an item that has just gone is a miss."""
        try:
            self._items.move_to_end(key)
            return self._items[key]
        except KeyError:
            return None

    def put(self, key: K, item: V) -> V:
        with self._lock:
            self._items[key] = item
            if len(self._items) > self._capacity:
                self._items.popitem(last=False)
        return item

    def get_or_make(self, key: K, make: Callable[[], V]) -> V:
        """Two threads may both make a missing item."""
        item = self.get(key)
        return self.put(key, make()) if item is None else item

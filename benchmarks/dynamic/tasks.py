"""Sizes, starting weights and seeded data. Every engine gets the same.

All train with Adam, and update only the rows of a table that a step has looked up, as DyNet does
by default. An LSTM's gates are in the order input, forget, output, candidate.
"""

import importlib
import statistics
import time
from dataclasses import dataclass

import numpy as np

RATE = 1e-3


@dataclass(frozen=True)
class Trees:
    """A Tree-LSTM with a loss at every node. A tree is (label, word) or (label, left, right)."""

    batch: int = 25
    embedding: int = 300
    hidden: int = 150
    words: int = 18_000
    classes: int = 5

    def shapes(self):
        return {
            "words": (self.words, self.embedding),
            **_layer("leaf", self.embedding, 3 * self.hidden),
            **_layer("join", 2 * self.hidden, 5 * self.hidden),
            **_layer("out", self.hidden, self.classes),
        }

    def example(self, rng, leaves=None):
        leaves, label = leaves or int(rng.integers(5, 36)), int(rng.integers(self.classes))
        if leaves == 1:
            return label, int(rng.integers(self.words))
        left = int(rng.integers(1, leaves))
        return label, self.example(rng, left), self.example(rng, leaves - left)


@dataclass(frozen=True)
class Tagger:
    """A BiLSTM and an MLP. One word in five is rare, and is read by a BiLSTM over its letters.

    A sentence is a list of (word or letters, tag).
    """

    batch: int = 32
    embedding: int = 128
    hidden: int = 50
    letter: int = 20
    mlp: int = 32
    words: int = 10_000
    letters: int = 80
    classes: int = 17

    def shapes(self):
        half = self.embedding // 2
        shapes = {"words": (self.words, 2 * half), "letters": (self.letters, self.letter)}
        for way in ("ahead", "back"):
            shapes |= _layer(f"spell_{way}", self.letter + half, 4 * half)
            shapes |= _layer(f"read_{way}", 2 * half + self.hidden, 4 * self.hidden)
        return (
            shapes
            | _layer("mlp", 2 * self.hidden, self.mlp)
            | _layer("out", self.mlp, self.classes)
        )

    def example(self, rng):
        def word():
            if rng.random() < 0.2:
                return rng.integers(self.letters, size=rng.integers(3, 13)).tolist()
            return int(rng.integers(self.words))

        return [(word(), int(rng.integers(self.classes))) for _ in range(rng.integers(5, 41))]


TASKS = {
    "Tree-LSTM": (Trees(), 3.0),
    "Tagger": (Tagger(), 2.0),
    "Wide tagger": (Tagger(batch=64, embedding=256, hidden=256, letter=64, mlp=256), 2.0),
}
TABLES = ("words", "letters")


def _layer(name, inputs, outputs):
    return {name: (outputs, inputs), f"{name}_bias": (outputs,)}


class Job:
    """One engine's training of one task. No batch comes twice."""

    def __init__(self, engine, task):
        self._task, self._rng = task, np.random.default_rng(0)
        weights = {
            name: (self._rng.normal(size=shape) / shape[-1] ** 0.5).astype(np.float32)
            for name, shape in task.shapes().items()
        }
        module = importlib.import_module(f"benchmarks.dynamic.{engine}")
        self._step = getattr(module, type(task).__name__.lower())(task, weights)

    def steps(self, count):
        """Each step's loss, and the median of their times."""
        task, losses, times = self._task, [], []
        for batch in [[task.example(self._rng) for _ in range(task.batch)] for _ in range(count)]:
            start = time.perf_counter()
            losses.append(self._step(batch))
            times.append(time.perf_counter() - start)
        return losses, statistics.median(times)

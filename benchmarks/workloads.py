"""What is timed. Nothing here imports an engine."""

from dataclasses import dataclass

import numpy as np

DROPOUT = 0.1
LEARNING_RATE = 1e-4
CHECKED_STEPS = 3


@dataclass(frozen=True)
class Workload:
    model: str  #: A function of `benchmarks.models`.
    shape: tuple
    vocabulary: int = 0

    def batch(self, shape=None):
        rng, shape = np.random.default_rng(0), shape or self.shape
        x = (
            rng.integers(1, self.vocabulary, shape)
            if self.vocabulary
            else rng.normal(size=shape).astype("f4")
        )
        return {"x": x, "label": rng.integers(0, 10, shape[0])}


WORKLOADS = {
    "small-mlp": Workload("small_mlp", (32, 64)),
    "wide-mlp": Workload("wide_mlp", (128, 784)),
    "cnn": Workload("cnn", (64, 1, 28, 28)),
    "resnet18": Workload("resnet18", (16, 3, 128, 128)),
    "minilm": Workload("minilm", (16, 64), 30522),
    "deep-transformer": Workload("deep_transformer", (16, 128), 1000),
}

CHAIN_SIZE = 4 << 20
CHAIN_RATIO, CHAIN_LAMBD, CHAIN_BIAS = 0.25, 0.5, 0.1


def chain_arrays():
    rng = np.random.default_rng(0)
    return rng.standard_normal(CHAIN_SIZE, "f4"), rng.standard_normal(CHAIN_SIZE, "f4")

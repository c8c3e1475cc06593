"""What is timed. Nothing here imports an engine."""

import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

LEARNING_RATE = 1e-4
CHECKED_STEPS = 3


def odd_sizes(sizes, seed, name):
    """Each within about a quarter of the size that it stands for."""
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return tuple(int(size * rng.uniform(0.75, 1.25)) | 1 for size in sizes)


@dataclass(frozen=True)
class Workload:
    name: str  #: With `_` for `-`, a function of `benchmarks.models`.
    shape: tuple  #: Of the input, whose first axis is the batch.
    widths: tuple
    dropout: float = 0
    vocabulary: int = 0  #: The input is token ids, if there is one.
    classes: int = 10
    dense: bool = False  #: Whether each token or pixel has a label, rather than each example.

    @property
    def images(self):
        return len(self.shape) == 4

    def batch(self):
        rng, shape = np.random.default_rng(0), self.shape
        x = (
            rng.integers(1, self.vocabulary, shape)
            if self.vocabulary
            else rng.normal(size=shape).astype("f4")
        )
        places = shape[2 if self.images else 1 :] if self.dense else ()
        return {"x": x, "label": rng.integers(0, self.classes, (shape[0], *places))}

    def drawn(self, seed):
        """The same network, with odd sizes."""
        rank = len(self.shape)
        sizes = odd_sizes(self.shape + self.widths, seed, self.name)
        shape = (sizes[0], self.shape[1], *sizes[2:rank]) if self.images else sizes[:rank]
        return replace(self, shape=shape, widths=sizes[rank:])

    def without_dropout(self):
        """Engines draw different masks, so their results are compared on this twin."""
        return replace(self, dropout=0)

    def path(self, folder, training=True):
        """Of its export, named for all that the file depends on."""
        fixed = self.widths if self.vocabulary else self.shape[1:] + self.widths
        form = ("dropout" if self.dropout else "training") if training else "inference"
        return Path(folder, f"{self.name}-{crossed(fixed)}-{form}.onnx")


def crossed(sizes):
    return "x".join(map(str, sizes))


def _by_name(*workloads):
    return {workload.name: workload for workload in workloads}


#: A transformer's widths are its heads, their size, and the width of its feed-forward layers.
TUNED = _by_name(
    Workload("small-mlp", (32, 64), (128, 128), dropout=0.2),
    Workload("wide-mlp", (128, 784), (512, 512)),
    Workload("cnn", (64, 1, 28, 28), (32, 64, 128)),
    Workload("resnet18", (16, 3, 128, 128), (64, 128, 256, 512)),
    Workload("lstm", (32, 40), (256, 256), vocabulary=5000, dense=True),
    Workload("minilm", (16, 64), (12, 32, 1536), 0.1, 30522),
)
UNTUNED = _by_name(
    Workload("distilgpt2", (4, 128), (12, 64, 3072), 0.1, 50257, classes=50257, dense=True),
    Workload("resnet50", (4, 3, 224, 224), (64, 128, 256, 512)),
    Workload("dinov2", (4, 3, 224, 224), (6, 64)),
    Workload("unet", (4, 3, 128, 128), (32, 64, 128, 256), dense=True),
    Workload("mobilenet", (8, 3, 224, 224), (32, 16, 24, 32, 64, 96, 160, 320, 1280)),
)
DEEP_TRANSFORMER = Workload("deep-transformer", (16, 128), (8, 32, 1024), 0.1, 1000)
WORKLOADS = TUNED | UNTUNED | _by_name(DEEP_TRANSFORMER)

CHAIN_SIZE = 4 << 20
CHAIN_RATIO, CHAIN_LAMBD, CHAIN_BIAS = 0.25, 0.5, 0.1

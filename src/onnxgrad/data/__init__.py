"""Data sets: arrays in memory, the files that hold them, and streams of batches."""

from onnxgrad.data.dataset import Dataset, check_count
from onnxgrad.data.examples import Examples
from onnxgrad.data.npz import read_npz, write_npz
from onnxgrad.data.prefetching import prefetched
from onnxgrad.data.streams import as_dataset

__all__ = [
    "Dataset",
    "Examples",
    "as_dataset",
    "check_count",
    "prefetched",
    "read_npz",
    "write_npz",
]

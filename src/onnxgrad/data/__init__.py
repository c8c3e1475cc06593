"""Data sets: arrays, streams of batches, and files read for a model (tables, pictures, text).

The modules that need the `data` extra are imported only when a file calls for them.
"""

from onnxgrad.data.dataset import Dataset
from onnxgrad.data.examples import Examples
from onnxgrad.data.npz import read_npz, write_npz
from onnxgrad.data.predicting import classify, predict
from onnxgrad.data.prefetching import prefetched
from onnxgrad.data.reading import Prepared, read
from onnxgrad.data.streams import as_dataset

__all__ = [
    "Dataset",
    "Examples",
    "Prepared",
    "as_dataset",
    "classify",
    "predict",
    "prefetched",
    "read",
    "read_npz",
    "write_npz",
]

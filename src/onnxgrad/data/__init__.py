"""Data sets: arrays in memory, and the files that hold them."""

from onnxgrad.data.arrays import Examples
from onnxgrad.data.npz import read_npz, write_npz

__all__ = ["Examples", "read_npz", "write_npz"]

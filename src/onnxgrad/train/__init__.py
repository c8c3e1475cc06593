"""Training: what is minimised, the compiled step, and the loop over a data set."""

from onnxgrad.train.trainer import Trainer

__all__ = ["Trainer"]

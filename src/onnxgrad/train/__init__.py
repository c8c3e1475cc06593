"""Training: what is minimised, the compiled step, the loop over a data set, and checkpoints."""

from onnxgrad.train.ctc import ctc_loss
from onnxgrad.train.history import History
from onnxgrad.train.trainer import Trainer

__all__ = ["History", "Trainer", "ctc_loss"]

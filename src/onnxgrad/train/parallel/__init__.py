"""Data-parallel training: one rank's part of a step. Only a job of several ranks imports this.

`dividing` gives a rank its examples, `gradients` sums their gradients with the others', `shards`
cuts the optimizer's work, and `step` and `stepper` put these in the place of a lone process's.
"""

from onnxgrad.train.parallel.stepper import RankStepper

__all__ = ["RankStepper"]

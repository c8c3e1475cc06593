"""From a fused graph and the sizes of one call to a launch table over one arena."""

from onnxgrad.plan.planner import make_plan
from onnxgrad.plan.table import Plan

__all__ = ["Plan", "make_plan"]

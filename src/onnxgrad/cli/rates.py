"""The learning rate that suits a job, for users who give none."""

from collections.abc import Collection
from typing import NamedTuple

from onnxgrad.model import Model

#: AdamW's rates. Adapters start at zero, and a head has learnt nothing that it could lose.
_NEW, _ADAPTERS, _PRETRAINED_CONVOLUTIONS, _PRETRAINED = 1e-3, 3e-4, 1e-4, 5e-5
#: A file does not say whether it was trained; but few train one of this size from nothing.
_LARGE = 2_000_000
#: The rules whose steps at a given rate are much smaller than Adam's.
_SCALES = {"sgd": 10, "adagrad": 10, "lamb": 10, "adadelta": 1000}


class Rates(NamedTuple):
    body: float
    head: float
    reason: str


def suited_rates(model: Model, head: Collection[str], optimizer: str) -> Rates:
    """`head` has the names of a new head's parameters."""
    if len(model.added) > len(head):
        body, reason = _ADAPTERS, "adapters"
    elif head or sum(x.storage.size for x in model.parameters.values()) > _LARGE:
        kinds = [node.op_type for node in model.network.nodes]
        is_convolutional = kinds.count("Conv") > kinds.count("MatMul") + kinds.count("Gemm")
        body = _PRETRAINED_CONVOLUTIONS if is_convolutional else _PRETRAINED
        reason = "a pretrained model"
    else:
        body, reason = _NEW, "a small model"
    scale = _SCALES.get(optimizer, 1)
    return Rates(body * scale, _NEW * scale, reason)

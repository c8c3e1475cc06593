"""What a trainer minimises, from the three ways in which a user can say it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from onnxgrad import ops
from onnxgrad.dtypes import FLOATS
from onnxgrad.errors import ArgumentError, InputError, ShapeError
from onnxgrad.ir import Extent, same
from onnxgrad.model import Model
from onnxgrad.names import listed, near
from onnxgrad.onnx_io import feeds
from onnxgrad.ops import Tensor, context
from onnxgrad.transforms import tree

Batch: TypeAlias = Mapping[str, Tensor]
_KEEP_ORDER = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}


class Measured(NamedTuple):
    loss: Tensor
    targets: Extent  #: How many the loss is the mean of.
    metrics: dict[str, Tensor]  #: Means over the same targets.


Objective: TypeAlias = Callable[[Batch], Measured]


class Named(Mapping[str, Tensor]):
    """What a loss function receives: the batch's entries and the model's named tensors."""

    def __init__(self, model: Model, batch: Batch) -> None:
        feeds.check_names(model.network, batch, allow_others=True)
        self.others = {name: x for name, x in batch.items() if name not in model.network.inputs}
        self.tensors = model.tensors(
            {name: batch[name] for name in batch if name not in self.others}
        )
        self._all = self.tensors | self.others

    def __getitem__(self, name: str) -> Tensor:
        if name in self.others and name in self.tensors:
            raise InputError(f"{name!r} is both in the batch and in the model: rename the batch's")
        if name not in self._all:
            raise InputError(
                f"{name!r} is neither in the batch nor in the model; {near(name, self._all)}"
            )
        return self._all[name]

    def __contains__(self, name: object) -> bool:
        return name in self._all

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._all else default

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)


def _target(named: Named, loss: str) -> Tensor:
    if len(named.others) != 1:
        raise InputError(
            f"the loss {loss!r} needs exactly one entry of the batch that is not a model input, "
            f"as its target; the batch has {listed(named.others)}"
        )
    return next(iter(named.others.values()))


def _logits(model: Model, named: Named) -> Tensor:
    """The first output; or, if the model ends in Softmax, what goes into that."""
    makers = {name: node for node in model.network.nodes for name in node.outputs}
    name = next(iter(model.outputs))
    first = named.tensors[name]
    while name in makers and makers[name].op_type in _KEEP_ORDER:
        name = makers[name].inputs[0]
    if name in makers and makers[name].op_type == "Softmax":
        return named.tensors[makers[name].inputs[0]].reshape(first.shape)
    return first


def _with_batch_axis(y: Tensor, target: Tensor) -> Tensor:
    """A file that was exported for one example may squeeze it away."""
    lacks = not same(y.shape[:1], target.shape[:1]) and target.shape[:1] == (1,) != y.shape[:1]
    return y[None] if lacks else y


def _cross_entropy(model: Model, batch: Batch) -> Measured:
    named = Named(model, batch)
    labels = _target(named, "cross_entropy")
    logits = _with_batch_axis(_logits(model, named), labels)
    loss = ops.cross_entropy(logits, labels)
    axis = ops.class_axis(logits, labels)
    if axis == 0 and labels.ndim:
        (name,) = named.others
        raise ShapeError(
            f"{name!r} is {labels.type} and the logits are {logits.type}: it needs a row each"
        )
    right = logits.argmax(axis) == labels
    return Measured(loss, labels.size, {"accuracy": right.astype("float64").mean()})


def _mse(model: Model, batch: Batch) -> Measured:
    named = Named(model, batch)
    target = _target(named, "mse")
    y = _with_batch_axis(named.tensors[next(iter(model.outputs))], target)
    return Measured(ops.mse(y, target), target.size, {})


LOSSES = {"cross_entropy": _cross_entropy, "mse": _mse}


def tensors_of(batch: Batch) -> list[Tensor]:
    """Also those in sequences and optionals."""
    return [x for x in tree.flatten(dict(batch))[0] if isinstance(x, Tensor)]


def _custom(function: Callable[[Batch], Any], batch: Batch) -> Measured:
    loss = function(batch)
    if not isinstance(loss, Tensor) or loss.dtype not in FLOATS or loss.size != 1:
        shown = loss.type if isinstance(loss, Tensor) else type(loss).__name__
        raise ShapeError(f"a loss is a tensor of one float, not {shown}; take its mean")
    # It is weighed by the targets of the first of our losses that it uses, or else by examples.
    recording = context.trace.get()
    counts = [
        *(recording.targets if recording else ()),
        *(x.shape[0] for x in tensors_of(batch) if x.shape),
        1,
    ]
    return Measured(loss.reshape(()), counts[0], {})


def make_objective(
    model: Model,
    loss: str | Callable[[Batch], Any] | None,
    objective: Callable[[Model, Batch], Any] | None,
) -> Objective:
    if objective is not None:
        if loss is not None:
            raise ArgumentError("give a loss or an objective, not both")
        if not callable(objective):
            raise ArgumentError(
                f"objective is a function of the model and a batch, not {objective!r}"
            )
        return partial(_custom, partial(objective, model))
    if callable(loss):
        return partial(_custom, lambda batch: loss(Named(model, batch)))
    name = "cross_entropy" if loss is None else loss
    if not isinstance(name, str) or name not in LOSSES:
        raise ArgumentError(f"there is no loss {name!r}; {near(name, LOSSES)}, or give a function")
    return partial(LOSSES[name], model)

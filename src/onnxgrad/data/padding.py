"""Keeping padding out of predictions and losses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxgrad.data.examples import Examples, Ragged
from onnxgrad.data.targets import CTC, OF_CLASSES
from onnxgrad.data.text import mask_for, mask_input
from onnxgrad.dtypes import F64, I64, Array
from onnxgrad.errors import InputError
from onnxgrad.model import Model
from onnxgrad.onnx_io.filling import MASK
from onnxgrad.ops.class_losses import IGNORED
from onnxgrad.runtime import Engine

_TOLERANCE = 1e-3


def inputs_of(model: Model, batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in batch.items() if name in model.network.inputs}


def with_and_without(
    model: Model, examples: Examples, outputs: Sequence[str] | None = None
) -> dict[str, tuple[Array, Array]]:
    """Each output for the shortest sequence, padded and not. Nothing if all have one length."""
    lengths = examples.lengths
    if lengths is None or lengths.min() == lengths.max():
        return {}
    rows = np.full(2, lengths.argmin())  # A batch of one would be compiled apart.
    width = int(min(2 * lengths.min() + 8, lengths.max()))
    training = False if any(x.op_type == "Dropout" for x in model.network.nodes) else None
    batches = (inputs_of(model, examples.take(rows, n)) for n in (width, None))
    longer, shorter = (model.run(batch, outputs, training) for batch in batches)
    return {x: (longer[x], y) for x, y in shorter.items() if isinstance(y, np.ndarray)}


def _is_harmless(model: Model, examples: Examples) -> bool:
    """Having a mask is no proof: a model may pool over the padding, or read its last position."""
    if model.engine.precision != "float32":  # Its rounding would pass for an effect.
        model = Model(model.network, Engine(model.engine.threads))
    for longer, shorter in with_and_without(model, examples).values():
        if shorter.dtype.hasobject:
            return False
        shared = longer[tuple(map(slice, shorter.shape))].astype(F64)
        scale = np.abs(shared).max(initial=0)
        if not np.allclose(shared, shorter.astype(F64), 0, _TOLERANCE * scale):
            return False
    return True


def objection(model: Model, examples: Examples, target: str | None, loss: Any) -> str | None:
    """Why sequences of unequal lengths must not share a batch, if they must not."""
    lengths, columns = examples.lengths, examples.columns
    if lengths is None or lengths.min() == lengths.max():
        return None
    if isinstance(columns.get(str(target)), Ragged) and not _skips_padding(loss):
        return f"the loss {loss!r} would count the padding"
    if not _tokens(inputs_of(model, columns)):  # Only the target is padded.
        return None
    if loss == CTC and "frame_counts" not in columns:
        return "there are no 'frame_counts' to tell the loss of any padding"
    if MASK not in columns and not mask_input(model.inputs.values()):
        return "the model takes no attention mask"
    return None if _is_harmless(model, examples) else "padding changes this model's results"


def _skips_padding(loss: Any) -> bool:
    return callable(loss) or loss in (*OF_CLASSES, CTC)


def _tokens(entries: Mapping[str, Any]) -> Ragged | None:
    return next((x for x in entries.values() if isinstance(x, Ragged)), None)


def with_mask(entries: Mapping[str, Any]) -> Mapping[str, Any]:
    """The next-token loss needs to know the padding, even if the model does not ask."""
    tokens = _tokens(entries)
    if tokens is None:
        return entries
    entries = {MASK: mask_for(I64, tokens), **entries}
    if isinstance(labels := entries.get("labels"), Ragged):
        entries["labels"] = replace(labels, fill=IGNORED, width=tokens.width)
    return entries


def beside_tokens(
    target: Array | Ragged, where: Callable[[int], str], inputs: Examples, loss: Any
) -> Array | Ragged:
    """A target for each token is padded as the tokens are."""
    tokens = _tokens(inputs.columns)
    if tokens is None or not isinstance(target, Ragged) or loss == CTC:
        return target
    given, needed = np.diff(target.offsets), np.diff(tokens.offsets)
    if (wrong := given != needed).any():
        if callable(loss):
            return target
        row = int(wrong.argmax())
        raise InputError(f"{where(row)}: there are {given[row]} targets for {needed[row]} tokens")
    if tokens.width and not _skips_padding(loss):
        raise InputError(
            f"{where(int(given.argmin()))}: this is padded to the input's {tokens.width} tokens, "
            f"and the loss {loss!r} would count the padding; in Python, give a loss function"
        )
    return replace(target, width=tokens.width)

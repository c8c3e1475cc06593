"""What several commands share."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from onnxgrad.data import Examples, check_count
from onnxgrad.dtypes import F32, FLOATS, Array
from onnxgrad.errors import ArgumentError, InputError, UnsupportedError
from onnxgrad.files import check_writable
from onnxgrad.model import Model
from onnxgrad.names import listed, near
from onnxgrad.onnx_io import feeds

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file.")]
DATA_HELP = "An .npz file with an array for each of the model's inputs, under that input's name."
DataPath = Annotated[Path, typer.Argument(metavar="DATA", help=DATA_HELP)]
OptionalData = Annotated[
    Path | None, typer.Argument(metavar="[DATA]", help=f"{DATA_HELP} By default, made up.")
]
Threads = Annotated[int | None, typer.Option(help="By default, one for each core.")]
Device = Annotated[str, typer.Option(help="Where to compute.")]
Target = Annotated[
    str | None, typer.Option(help="The array of labels. By default, the one that is no input.")
]
Loss = Annotated[
    str | None,
    typer.Option(help="cross_entropy (the default for integer targets) or mse (for floats)."),
]


def note(message: str) -> None:
    print(message, file=sys.stderr)


def check_output(output: Path, *kept: Path | None) -> None:
    """Fail before the work rather than after it, and never over a file that is being read."""
    check_writable(output)
    for path in kept:
        if path is not None and os.path.exists(output) and path.exists() and output.samefile(path):
            raise ArgumentError(f"the output would overwrite {path}")


def select(model: Model, arrays: Mapping[str, Array], target: str | None) -> dict[str, Array]:
    """The model's inputs and, if one is named, the target."""
    feeds.check_names(model.network, arrays, allow_others=True)
    if target is not None and target not in arrays:
        raise InputError(f"the data has no array {target!r}; {near(target, arrays)}")
    chosen = {
        name: x for name, x in arrays.items() if name in model.network.inputs or name == target
    }
    if unused := [name for name in arrays if name not in chosen]:
        note(f"not used, since the model has no such input: {listed(unused)}")
    return chosen


def find_target(model: Model, arrays: Mapping[str, Array], target: str | None) -> str:
    feeds.check_names(model.network, arrays, allow_others=True)
    others = [name for name in arrays if name not in model.network.inputs]
    if target in model.network.inputs:
        raise InputError(f"the target {target!r} is an input of the model")
    if target is None and len(others) != 1:
        raise InputError(
            f"which array is the target? Those that are not inputs: {listed(others)}. "
            "Name one with --target"
        )
    return others[0] if target is None else target


def default_loss(target: Array) -> str:
    return "mse" if target.dtype in FLOATS else "cross_entropy"


def summary(results: Mapping[str, float]) -> str:
    accuracy = f", accuracy {results['accuracy']:.1%}" if "accuracy" in results else ""
    return f"loss {results['loss']:.4g}{accuracy}"


def first_batch(arrays: dict[str, Array], size: int) -> dict[str, Array]:
    """Arrays of unequal lengths are no table of examples, and are taken whole."""
    is_table = len({len(x) for x in arrays.values() if x.ndim}) == 1
    return next(Examples(arrays).batches(size))[0] if is_table else arrays


def made_up(model: Model, batch_size: int, extent: int) -> dict[str, Array]:
    """Positive noise for floats. Ones for the rest: a valid token, a mask that hides nothing.

    `extent` is for the dynamic axes other than the first.
    """
    check_count("batch_size", batch_size)
    rng, arrays = np.random.default_rng(0), {}
    for name, port in model.inputs.items():
        if port.around or port.holds_strings:
            raise UnsupportedError(f"{name!r} is a {port}, which cannot be made up; give data")
        axes = enumerate(port.shape or ())
        shape = [n if isinstance(n, int) else extent if axis else batch_size for axis, n in axes]
        dtype = F32 if port.dtype is None else port.dtype
        arrays[name] = np.asarray(
            rng.uniform(size=shape) if dtype in FLOATS else np.ones(shape), dtype
        )
    return arrays

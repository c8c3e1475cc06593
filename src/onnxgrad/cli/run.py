"""`onnxgrad run`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from onnxgrad.cli import common
from onnxgrad.data import Examples, read_npz, write_npz
from onnxgrad.dtypes import Array
from onnxgrad.errors import ShapeError, UnsupportedError
from onnxgrad.model import Model, load
from onnxgrad.train.progress import Progress


def run(
    model_path: common.ModelPath,
    data: common.DataPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file for the outputs.")],
    batch_size: Annotated[
        int | None, typer.Option(help="Rows at a time. By default, all at once.")
    ] = None,
    device: common.Device = "cpu",
    threads: common.Threads = None,
    debug: Annotated[bool, typer.Option(help="Name the first node that makes a NaN.")] = False,
) -> None:
    """Run MODEL on DATA."""
    model = load(model_path, device, threads=threads, debug=debug)
    common.check_output(output, data, *model.network.paths)
    for port in model.outputs.values():
        if port.around:
            raise UnsupportedError(f"{port.name!r} is a {port}, which .npz cannot hold; use Python")
    inputs = common.select(model, read_npz(data), None)
    results = model.run(inputs) if batch_size is None else _in_batches(model, inputs, batch_size)
    write_npz(output, results)
    shown = ", ".join(f"{name} {x.dtype}{list(x.shape)}" for name, x in results.items())
    print(f"wrote {output}: {shown}")


def _in_batches(model: Model, inputs: dict[str, Array], size: int) -> dict[str, Array]:
    examples = Examples(inputs)
    parts: dict[str, list[Array]] = {name: [] for name in model.outputs}
    with Progress(examples.batch_count(size), show=None) as progress:
        for batch, count in examples.batches(size):
            for name, y in model.run(batch).items():
                if y.shape[:1] != (count,):
                    raise ShapeError(
                        f"{name!r} has no row for each example, so leave out --batch-size"
                    )
                parts[name].append(y)
            progress.advance(lambda: "running")
    return {name: np.concatenate(arrays) for name, arrays in parts.items()}

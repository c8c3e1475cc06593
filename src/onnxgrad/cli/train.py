"""`onnxgrad train`."""

from pathlib import Path
from typing import Annotated

import typer

from onnxgrad import optim
from onnxgrad.cli import common
from onnxgrad.data import read_npz
from onnxgrad.errors import ArgumentError
from onnxgrad.model import load
from onnxgrad.train import Trainer

OPTIMIZERS = {"adamw": optim.AdamW, "adam": optim.Adam, "sgd": optim.SGD}


def train(
    model_path: common.ModelPath,
    data: common.DataPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where the tuned model goes.")],
    target: common.Target = None,
    loss: common.Loss = None,
    epochs: int = 3,
    batch_size: int = 32,
    lr: Annotated[float, typer.Option(help="The learning rate.")] = 1e-3,
    optimizer: Annotated[str, typer.Option(help=", ".join(OPTIMIZERS))] = "adamw",
    seed: Annotated[int, typer.Option(help="Decides the order of examples and dropout masks.")] = 0,
    train: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Train only these weights.")
    ] = None,
    freeze: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave these weights alone.")
    ] = None,
    validation: Annotated[
        Path | None, typer.Option(help="Held-out data, scored after each epoch.")
    ] = None,
    memory_limit: Annotated[
        int | None, typer.Option(metavar="BYTES", help="For activations.")
    ] = None,
    device: common.Device = "cpu",
    threads: common.Threads = None,
    debug: Annotated[bool, typer.Option(help="Name the first node that makes a NaN.")] = False,
) -> None:
    """Fine-tune MODEL on DATA."""
    if optimizer not in OPTIMIZERS:
        raise ArgumentError(f"the optimizers are {', '.join(OPTIMIZERS)}, not {optimizer!r}")
    model, arrays = load(model_path, device, threads=threads, debug=debug), read_npz(data)
    common.check_output(output, data, validation, *model.network.paths[1:])
    target = common.find_target(model, arrays, target)
    examples = common.select(model, arrays, target)
    held_out = None if validation is None else common.select(model, read_npz(validation), target)
    loss = loss or common.default_loss(examples[target])
    trainer = Trainer(
        model,
        loss,
        OPTIMIZERS[optimizer](lr),
        train or None,
        freeze,
        seed,
        memory_limit=memory_limit,
    )
    weights = sum(x.storage.size for x in trainer.parameters.values())
    tensors = len(trainer.parameters)
    common.note(f"training {weights:,} weights in {tensors} tensors: {loss} against {target!r}")
    trainer.fit(examples, epochs, batch_size, held_out, progress=True)
    model.save(output)
    print(f"wrote {output}")

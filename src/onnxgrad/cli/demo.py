"""`onnxgrad demo`."""

import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from onnxgrad.cli import common
from onnxgrad.data import write_npz
from onnxgrad.errors import Error, FileError
from onnxgrad.files import replacing
from onnxgrad.model import load
from onnxgrad.onnx_io.sample import digit_classifier
from onnxgrad.optim import AdamW
from onnxgrad.train import Trainer

EPOCHS, BATCH_SIZE, HELD_OUT = 15, 32, 360


def demo(
    folder: Annotated[Path, typer.Option(help="Where the files go.")] = Path("onnxgrad-demo"),
) -> None:
    """Train a small ONNX classifier on scikit-learn's handwritten digits."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise Error("the demo's data comes with scikit-learn: pip install scikit-learn") from None
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot make the folder {folder}: {error.strerror}") from error
    digits = load_digits()
    data = {"image": (digits.images[:, None] / 16).astype(np.float32), "label": digits.target}
    order = np.random.default_rng(0).permutation(len(digits.target))
    test, train = (
        {name: x[rows] for name, x in data.items()} for rows in np.split(order, [HELD_OUT])
    )
    write_npz(folder / "train.npz", train)
    write_npz(folder / "test.npz", test)
    with replacing(folder / "untrained.onnx") as file:
        file.write(digit_classifier())

    model = load(folder / "untrained.onnx")
    trainer = Trainer(model, "cross_entropy", AdamW(3e-3))
    print(
        f"{model}\nbefore, on {HELD_OUT} held-out digits: {common.summary(trainer.evaluate(test))}"
    )
    start = time.perf_counter()
    trainer.fit(train, EPOCHS, BATCH_SIZE)
    seconds = time.perf_counter() - start
    print(f"{EPOCHS} epochs on {len(train['label'])} digits took {seconds:.1f} s with compiling")
    print(f"after, on {HELD_OUT} held-out digits: {common.summary(trainer.evaluate(test))}")
    model.save(folder / "tuned.onnx")
    write_npz(folder / "answers.npz", model.run({"image": test["image"]}, training=False))
    print(f"wrote {folder / 'tuned.onnx'}, with its data and its answers beside it")

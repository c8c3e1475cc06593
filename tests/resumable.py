"""Runs that the checkpoint tests break off, in this process and in others."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from networks import cnn, mlp, mlp_batch, weights_of
from support import normal

import onnxgrad as og


def images(step):
    return {"x": normal(4, 3, 8, 8, seed=step), "label": np.arange(4) % 3}


def stepper(threads=None):
    """Running statistics, a schedule, and a gradient that waits after an odd number of steps."""
    optimizer = og.optim.AdamW(og.optim.Cosine(0.02, 6, warmup=2))
    return og.Trainer(og.load(cnn(), threads=threads), optimizer=optimizer, accumulate=2)


def with_dropout(threads=None, **options):
    optimizer = og.optim.AdamW(og.optim.Cosine(0.02, 10, warmup=2))
    return og.Trainer(og.load(mlp(ratio=0.2), threads=threads), optimizer=optimizer, **options)


def fitter(**options):
    optimizer = og.optim.AdamW(og.optim.Linear(0.02, warmup=0.1))
    options = {"optimizer": optimizer, "accumulate": 2, "average": 0.9} | options
    return og.Trainer(og.load(mlp(ratio=0.2)), **options)


def fit(trainer, folder=None, **options):
    options = {"data": mlp_batch(125), "epochs": 6, "batch_size": 16, "validation": 0.2} | options
    return trainer.fit(checkpoint_dir=folder, **options), weights_of(trainer.model)


def in_a_new_process(code, *arguments, **options):
    """`code` sees this module's names."""
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-c", f"from resumable import *\n{code}", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        **options,
    )

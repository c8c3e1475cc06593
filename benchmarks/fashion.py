"""Trains on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from the same weights and batches."""

import gzip
import time

import numpy as np

EPOCHS, RATE = 2, 1e-3


def _read(data, part):
    def array(name, header):
        content = gzip.decompress((data / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    images = array("images-idx3", 16).reshape(-1, 1, 28, 28)
    return images / np.float32(255), array("labels-idx1", 8).astype(np.int64)


def _onnxgrad(workload, folder, precision):
    from benchmarks.engines import ours

    trainer = ours.trainer(workload, folder, RATE, precision=precision)
    return trainer.step, lambda x: trainer.model.run({"x": x})["logits"]


def _torch(workload, folder, precision):
    import torch

    from benchmarks.engines import pytorch

    trainer = pytorch.Trainer(workload, RATE, precision=precision)

    @torch.no_grad()
    @torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16")
    def predict(x):
        return trainer.model(torch.from_numpy(x)).float().numpy()

    return trainer.step, predict


def train(engine, workload, folder, precision, data):
    """The share of the test images that it then gets right, and the seconds that training took."""
    step, predict = {"onnxgrad": _onnxgrad, "torch": _torch}[engine](workload, folder, precision)
    (images, labels), rng, size = _read(data, "train"), np.random.default_rng(0), workload.shape[0]
    start = time.perf_counter()
    for _ in range(EPOCHS):
        for rows in rng.permutation(len(labels))[: len(labels) // size * size].reshape(-1, size):
            step({"x": images[rows], "label": labels[rows]})
    seconds = time.perf_counter() - start
    images, labels = _read(data, "t10k")
    answers = np.concatenate([predict(x).argmax(1) for x in np.split(images, 20)])
    return float((answers == labels).mean()), seconds

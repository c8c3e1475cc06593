"""Each loss follows PyTorch's for 20 steps, on a new batch each. PyTorch works in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import onnx_model
from support import assert_close, normal
from transformers.loss.loss_utils import ForCausalLMLoss

import onnxgrad as og

BATCH, TIME, CLASSES = 6, 9, 5
WEIGHT = [0.5, 2.0, 1.0, 0.0, 3.0]
TORCH_WEIGHT = torch.tensor(WEIGHT, dtype=float)


def labels(rng):
    return rng.integers(0, CLASSES, (BATCH, TIME))


def some_ignored(rng):
    return np.where(rng.random((BATCH, TIME)) < 0.3, -100, labels(rng))


def numbers(rng):
    return rng.normal(size=(BATCH, TIME, CLASSES)).astype("f4")


def shares(rng):
    x = np.maximum(numbers(rng), 0) + np.eye(CLASSES, dtype="f4")[labels(rng)]  # With zeros.
    return x / x.sum(-1, keepdims=True)


def transcripts(rng):
    """Of 0 to 4 labels, some repeated."""
    is_label = np.arange(4) < rng.permutation([0, 1, 2, 3, 4, 4])[:, None]
    return np.where(is_label, rng.integers(1, 4, (BATCH, 4)), -100)


def rows(x):
    return x.flatten(0, 1)


def their_ctc(y, to, frames=(TIME,) * BATCH, **options):
    lengths = (to >= 0).sum(1)
    return F.ctc_loss(y.log_softmax(2).transpose(0, 1), to, frames, tuple(lengths), **options)


def their_contrastive(a, b):
    scores = F.normalize(a[:, 0]) @ F.normalize(b[:, 0]).T / 0.2
    return sum(F.cross_entropy(x, torch.arange(BATCH)) for x in (scores, scores.T)) / 2


FRAMES, MARKS = (9, 8, 9, 7, 8, 9), np.array([1, -1, -1, 1, -1, 1])
#: The model's last op, the loss by name or as a function, PyTorch's, and what makes the targets.
CASES = {
    "cross_entropy": (
        "Identity",
        None,
        lambda y, to: F.cross_entropy(rows(y), rows(to)),
        some_ignored,
    ),
    "weights and smoothing": (
        "Identity",
        lambda y, to: og.cross_entropy(y, to, weight=WEIGHT, label_smoothing=0.2, ignore_index=2),
        lambda y, to: F.cross_entropy(
            rows(y), rows(to), TORCH_WEIGHT, ignore_index=2, label_smoothing=0.2
        ),
        labels,
    ),
    "probabilities": (
        "Identity",
        lambda y, to: og.cross_entropy(y, to, -1, weight=WEIGHT, label_smoothing=0.2),
        lambda y, to: F.cross_entropy(rows(y), rows(to), TORCH_WEIGHT, label_smoothing=0.2),
        shares,
    ),
    "after a softmax": (
        "Softmax",
        "cross_entropy",
        lambda y, to: F.cross_entropy(rows(y), rows(to)),
        labels,
    ),
    "nll": ("LogSoftmax", None, lambda y, to: F.nll_loss(rows(y).log_softmax(1), rows(to)), labels),
    "nll with weights": (
        "Identity",
        lambda y, to: og.nll(y, to, weight=WEIGHT),
        lambda y, to: F.nll_loss(rows(y), rows(to), TORCH_WEIGHT),
        some_ignored,
    ),
    "binary_cross_entropy": ("Sigmoid", None, F.binary_cross_entropy_with_logits, shares),
    "pos_weight": (
        "Identity",
        lambda y, to: og.binary_cross_entropy(y, to, pos_weight=WEIGHT),
        lambda y, to: F.binary_cross_entropy_with_logits(y, to, pos_weight=TORCH_WEIGHT),
        shares,
    ),
    "mse": ("Identity", None, F.mse_loss, numbers),
    "l1": ("Identity", None, F.l1_loss, numbers),
    "huber": ("Identity", None, F.huber_loss, numbers),
    "delta, summed": (
        "Identity",
        lambda y, to: og.huber(y, to, 0.3, reduction="sum") / 50,
        lambda y, to: F.huber_loss(y, to, "sum", 0.3) / 50,
        numbers,
    ),
    "kl_divergence": (
        "Identity",
        lambda y, to: og.kl_divergence(y, to, -1),
        lambda y, to: F.kl_div(rows(y).log_softmax(1), rows(to), reduction="batchmean"),
        shares,
    ),
    "cosine": (
        "Identity",
        None,
        lambda y, to: F.cosine_embedding_loss(rows(y), rows(to), torch.ones(1)),
        numbers,
    ),
    "margin": (
        "Identity",
        lambda y, to: og.cosine_loss(y[:, 0], to[:, 0], MARKS, 0.1),
        lambda y, to: F.cosine_embedding_loss(y[:, 0], to[:, 0], torch.from_numpy(MARKS), 0.1),
        numbers,
    ),
    "contrastive": (
        "Identity",
        lambda y, to: og.contrastive_loss(y[:, 0], to[:, 0], 0.2),
        their_contrastive,
        numbers,
    ),
    "ctc": ("LogSoftmax", None, their_ctc, transcripts),
    "frames and a blank": (
        "Identity",
        lambda y, to: og.ctc_loss(y, to, FRAMES, blank=4, reduction="none").mean(),
        lambda y, to: their_ctc(y, to, FRAMES, blank=4, reduction="none").mean(),
        transcripts,
    ),
    "next_token": (
        "Identity",
        og.next_token_loss,
        lambda y, to: ForCausalLMLoss(y, to, CLASSES),
        some_ignored,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_losses(name):
    last, ours, theirs, make = CASES[name]
    graph = f"g (float[n, t, 8] x) => (float[n, t, 5] y) {{ z = MatMul(x, w) y = {last}(z) }}"
    model, rng = og.load(onnx_model(graph, w=normal(8, CLASSES))), np.random.default_rng(0)
    loss = (lambda t: ours(t["y"], t["to"])) if callable(ours) else ours or name
    trainer = og.Trainer(model, loss, og.optim.SGD(0.2))
    w = torch.tensor(normal(8, CLASSES), dtype=float, requires_grad=True)
    optimizer = torch.optim.SGD([w], 0.2)
    for step in range(20):
        x, to = normal(BATCH, TIME, 8, seed=step), make(rng)
        optimizer.zero_grad()
        target = torch.from_numpy(to.astype(float) if to.dtype == "f4" else to)
        (expected := theirs(torch.from_numpy(x).double() @ w, target)).backward()
        optimizer.step()
        assert_close(trainer.step({"x": x, "to": to}), expected.item())
    assert_close(model.parameters["w"], w.detach())

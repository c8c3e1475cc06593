"""`Optimizer.minimize`, against a `Trainer`'s steps and against updates of whole tables."""

import numpy as np
import pytest

import onnxgrad as og
from onnxgrad.optim import minimizing


class Lookup(og.nn.Module):
    def __init__(self):
        rng = np.random.default_rng(0)
        self.table = og.Parameter(rng.normal(size=(2000, 4)).astype(np.float32), "table")
        self.out = og.Parameter(rng.normal(size=(4, 3)).astype(np.float32), "out")

    def forward(self, ids):
        return og.tanh(self.table[ids]) @ self.out


RULES = [
    (lambda: og.optim.SGD(0.1), True),
    (lambda: og.optim.SGD(0.1, momentum=0.9), True),
    (lambda: og.optim.Adagrad(0.1), True),
    (lambda: og.optim.Adam(og.optim.StepDecay(0.1, 1)), True),
    (lambda: og.optim.AdamW(0.1, groups={"table": {"sparse": True}}), True),
    (lambda: og.optim.AdamW(0.1), False),
]


@pytest.mark.parametrize(("make", "skips"), RULES)
def test_steps_are_a_trainers(make, skips, monkeypatch):
    by_rows, take = [], minimizing._Update.take
    monkeypatch.setattr(
        minimizing._Update, "take", lambda *a: by_rows.append(a[1] is not None) or take(*a)
    )
    rng, (trained, lazy, taped) = np.random.default_rng(1), (Lookup() for _ in range(3))
    trainer = og.Trainer(trained, "cross_entropy", make(), clip_norm=0.2)
    score = og.cell(lambda word, label: og.cross_entropy(taped(word), label))
    first, second = make(), make()
    for low in (0, 100, 50):
        ids, labels = low + rng.integers(380, size=500), rng.integers(3, size=500)
        expected = trainer.step({"ids": ids, "label": labels})
        loss = og.cross_entropy(lazy(ids), labels)
        assert float(loss) == pytest.approx(expected, rel=1e-5)  # A read keeps its history.
        assert first.minimize(loss, clip_norm=0.2) == pytest.approx(expected, rel=1e-5)
        loss = og.stack(list(map(score, ids, labels))).mean()
        assert second.minimize(loss, clip_norm=0.2) == pytest.approx(expected, rel=1e-5)
    for name, x in trained.parameters.items():
        for other in (lazy, taped):
            np.testing.assert_allclose(other.parameters[name].numpy(), x.numpy(), atol=1e-4)
    assert sum(by_rows) == 6 * skips and first.steps == second.steps == 3


@pytest.mark.parametrize("mark", [og.cell, lambda function: function])
@pytest.mark.parametrize(("x", "culprit"), [(-1.0, "the loss"), (0.0, "the gradient's norm")])
def test_a_step_that_is_not_finite_changes_nothing(mark, x, culprit):
    a, b = og.Parameter(np.float32(1)), og.Parameter(np.float32(2))
    optimizer, root = og.optim.Adam(0.5), mark(lambda x: og.sqrt(a * x) + b)
    with pytest.raises(og.NonFiniteError, match=culprit):
        optimizer.minimize(root(x))
    assert (a.item(), b.item(), optimizer.steps) == (1, 2, 0)
    assert optimizer.minimize(root(4.0)) == 4
    assert (a.item(), b.item()) == pytest.approx((0.5, 1.5))


def test_graphs_of_no_cells_that_keep_changing_go_on_the_tape():
    w, optimizer = og.Parameter(np.float64(1)), og.optim.SGD(1.0)
    for length in range(1, 9):
        w.assign(1.0)
        x = og.tensor(np.float64(2))
        for _ in range(length):
            x = x * w
        assert optimizer.minimize(x) == 2 and w.item() == 1 - 2 * length


def test_what_is_no_loss():
    w, optimizer = og.Parameter(np.ones(2, np.float32)), og.optim.SGD()
    with pytest.raises(og.ArgumentError, match="takes a tensor"):
        optimizer.minimize(0.0)
    with pytest.raises(og.ShapeError, match="one float"):
        optimizer.minimize(w * 2)
    with pytest.raises(og.ArgumentError, match="reaches no parameter"):
        optimizer.minimize(og.stop_gradient(w).sum())
    with pytest.raises(og.TraceError, match="inside jit"):
        og.jit(lambda x: optimizer.minimize((x * w).sum()))(w.numpy())

"""Optimizers, schedules and averages follow PyTorch's for 20 steps. PyTorch works in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers.optimization as hf
from networks import mlp, mlp_batch, onnx_model, weights_of
from support import assert_close, normal

import onnxgrad as og


def twin_of(model):
    return {
        k: torch.tensor(x, dtype=float, requires_grad=True) for k, x in weights_of(model).items()
    }


def twin_loss(w, batch):
    hidden = F.linear(torch.from_numpy(batch["x"]).double(), w["w1"], w["b1"]).sigmoid()
    return F.cross_entropy(hidden @ w["w2"] + w["b2"], torch.from_numpy(batch["label"]))


def follow(trainer, twin, optimizer, after=lambda: None, loss_of=twin_loss, batch_of=mlp_batch):
    before = weights_of(trainer.model)
    for step in range(20):
        optimizer.zero_grad()
        (loss := loss_of(twin, batch := batch_of(seed=step))).backward()
        optimizer.step()
        after()
        assert_close(trainer.step(batch), loss.item())
    for name, x in weights_of(trainer.model).items():  # To a thousandth of how far it has moved.
        expected = twin[name].detach().numpy()
        assert abs(x - expected).max() < 1e-3 * abs(expected - before[name]).max()


DECAY = {"weight_decay": 0.05}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(x, {}) for x in ("Adam", "AdamW", "Adamax", "Adagrad", "RMSprop", "Adadelta")],
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3} | DECAY),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
        ("Adam", DECAY),
        ("AdamW", {"lr": 3e-3, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.2}),
        ("AdamW", {"betas": (0.9, 0.5), "amsgrad": True}),
        ("AMSGrad", {"betas": (0.9, 0.5)} | DECAY),
        ("Adamax", {"lr": 0.01, "betas": (0.8, 0.7), "eps": 1e-3} | DECAY),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.01, "eps": 1e-3} | DECAY),
        ("RMSprop", {"lr": 3e-3, "alpha": 0.8, "momentum": 0.7, "centered": True} | DECAY),
        ("Adadelta", {"lr": 0.5, "rho": 0.7, "eps": 1e-4} | DECAY),
    ],
)
def test_optimizers(name, options):
    twin = twin_of(model := og.load(mlp()))
    theirs = (
        torch.optim.Adam(twin.values(), amsgrad=True, **options)
        if name == "AMSGrad"
        else getattr(torch.optim, name)(twin.values(), **options)
    )
    follow(og.Trainer(model, optimizer=getattr(og.optim, name)(**options)), twin, theirs)


def test_groups_a_schedule_clipping_and_an_average():
    twin = twin_of(model := og.load(mlp()))
    groups = [
        {"params": [twin["w1"]]},
        {"params": [twin["b1"]], "weight_decay": 0},
        {"params": [twin["w2"]], "lr": 0.03, "betas": (0.5, 0.9)},
        {"params": [twin["b2"]], "lr": 0.03, "betas": (0.5, 0.9), "weight_decay": 0},
    ]
    theirs = torch.optim.AdamW(groups, 0.01, weight_decay=0.5)
    theirs.register_step_pre_hook(
        lambda *_: torch.nn.utils.clip_grad_norm_(twin.values(), 0.3) and None
    )
    schedule = hf.get_cosine_schedule_with_warmup(theirs, 4, 20)
    holder = torch.nn.ParameterList([torch.nn.Parameter(x.detach()) for x in twin.values()])
    average = torch.optim.swa_utils.AveragedModel(holder)

    def after():
        schedule.step()
        if schedule.last_epoch > 10:
            average.update_parameters(holder)

    ours = og.optim.AdamW(
        og.optim.Cosine(0.01, 20, warmup=0.2),
        weight_decay=0.5,
        groups={"b*": {"weight_decay": 0}, "*2": {"lr_scale": 3, "betas": (0.5, 0.9)}},
    )
    trainer = og.Trainer(model, optimizer=ours, clip_norm=0.3, average=1, average_after=10)
    follow(trainer, twin, theirs, after)
    with trainer.averaged():
        assert_close(weights_of(model), [x.detach() for x in average.parameters()])


@pytest.mark.parametrize(
    ("ours", "make"),
    [
        (og.optim.Constant(2, warmup=5), lambda x: hf.get_constant_schedule_with_warmup(x, 5)),
        (og.optim.Linear(2, 15, warmup=5), lambda x: hf.get_linear_schedule_with_warmup(x, 5, 15)),
        (og.optim.InverseSqrt(2, warmup=5), lambda x: hf.get_inverse_sqrt_schedule(x, 5)),
        (og.optim.StepDecay(2, every=6), lambda x: torch.optim.lr_scheduler.StepLR(x, 6)),
        (
            og.optim.Cosine(2, 20, final=0.5),
            lambda x: torch.optim.lr_scheduler.CosineAnnealingLR(x, 20, 0.5),
        ),
    ],
)
def test_schedules(ours, make):
    theirs = make(optimizer := torch.optim.SGD([torch.zeros(1)], 2))
    for step in range(20):
        assert ours(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize(("ours", "theirs"), [("Adam", "SparseAdam"), ("Adagrad", "Adagrad")])
def test_sparse_updates(ours, theirs):
    graph = "g (int64[n] ids) => (float[n, 4] y) { y = Gather(table, ids) }"
    twin = twin_of(model := og.load(onnx_model(graph, table=normal(30, 4))))

    def batch_of(seed):
        return {
            "ids": np.random.default_rng(seed).integers(0, 30, 9),
            "to": normal(9, 4, seed=seed),
        }

    def loss_of(w, batch):
        y = F.embedding(torch.from_numpy(batch["ids"]), w["table"], sparse=True)
        return F.mse_loss(y, torch.from_numpy(batch["to"]).double())

    trainer = og.Trainer(model, "mse", getattr(og.optim, ours)(0.01, eps=1e-12, sparse=True))
    optimizer = getattr(torch.optim, theirs)(twin.values(), 0.01, eps=1e-12)
    follow(trainer, twin, optimizer, loss_of=loss_of, batch_of=batch_of)

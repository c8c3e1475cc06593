"""Exported networks train as their originals do."""

import numpy as np
import pytest
import torch
from networks import judge, weights_of
from support import assert_close, normal

import onnxgrad as og
from benchmarks import models
from benchmarks.workloads import WORKLOADS


def exported(name, x, path, training=True):
    original = models.build(WORKLOADS[name].without_dropout()).to(torch.from_numpy(x).dtype)
    models.export(original, torch.from_numpy(x), path, training)
    return original, og.load(path)


def torch_step(original, optimizer, batch):
    optimizer.zero_grad()
    logits = original(torch.from_numpy(batch["x"]).to(next(original.parameters()).dtype))
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(batch["label"]))
    loss.backward()
    optimizer.step()
    return loss.item()


def test_an_export_follows_its_original_for_20_steps(tmp_path):
    batch = WORKLOADS["small-mlp"].batch()
    original, model = exported("small-mlp", batch["x"], tmp_path / "model.onnx")
    optimizer = torch.optim.AdamW(original.double().parameters())
    trainer = og.Trainer(model, optimizer=og.optim.AdamW())
    for _ in range(20):
        assert_close(trainer.step(batch), torch_step(original, optimizer, batch))
    assert_close(weights_of(model), [x.detach() for x in original.parameters()], 1e-4)


def images(size, side):
    return {"x": normal(size, 3, side, side), "label": np.arange(size) % 10}


def test_resnet18_gradients_and_statistics_match_pytorch(tmp_path):
    # In float64: in float32, one ReLU that rounds to the other side moves every earlier gradient.
    batch, dy = images(4, 128) | {"x": normal(4, 3, 128, 128, dtype=float)}, normal(4, 10)
    original, model = exported("resnet18", batch["x"], tmp_path / "model.onnx")
    logits = original(torch.from_numpy(batch["x"]))
    logits.backward(torch.from_numpy(dy).double())
    assert_close(model.run({"x": batch["x"]})["logits"], logits.detach(), 1e-9)
    gradients = model.vjp({"x": batch["x"]}, {"logits": dy})
    assert gradients.keys() == dict(original.named_parameters()).keys()
    errors = [
        np.linalg.norm(gradients[name] - x.grad.numpy()) / np.linalg.norm(x.grad)
        for name, x in original.named_parameters()
    ]
    assert max(errors) < 1e-9
    og.Trainer(model).step(batch)
    means = {name: x for name, x in original.named_buffers() if name.endswith("running_mean")}
    assert_close(model.run({"x": batch["x"]}, outputs=list(means)), means)


@pytest.mark.parametrize("exporter", ["training", "inference", "dynamo"])
def test_a_resnet18_export_trains_and_onnxruntime_runs_the_result(exporter, tmp_path):
    batch, path = images(8, 64), tmp_path / "model.onnx"
    if exporter == "dynamo":
        example, names = (
            (torch.from_numpy(batch["x"]),),
            {"input_names": ["x"], "output_names": ["logits"]},
        )
        torch.onnx.export(
            models.build(WORKLOADS["resnet18"]).eval(),
            example,
            path,
            dynamic_shapes=[{0: "batch"}],
            **names,
        )
        model = og.load(path)
    else:
        _, model = exported("resnet18", batch["x"], path, exporter == "training")
    trainer = og.Trainer(model, optimizer=og.optim.AdamW(1e-4))
    losses = [trainer.step(batch) for _ in range(25)]
    assert losses[-1] < losses[0] / 2
    model.save(tmp_path / "tuned.onnx")
    feeds = {"x": images(3, 64)["x"]}
    assert_close(judge(tmp_path / "tuned.onnx", feeds), model.run(feeds, training=False), 1e-4)

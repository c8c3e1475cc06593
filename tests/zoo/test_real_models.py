"""Real files, as exporters and publishers deliver them. `make zoo` runs this."""

import re

import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import hf_hub_download
from networks import judge, session_of, weights_of
from originals import ORIGINALS, exported, ids
from support import normal, op_names

import onnxgrad as og

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RECOGNISED = {
    "distilgpt2": "Attention Standardize TanhGelu",
    "smollm2": "Attention Standardize Silu",
    "dinov2": "Attention Standardize Gelu",
    "whisper": "Attention Standardize Gelu",
}


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def cotangent_for(y):
    return normal(*y.shape) / np.float32(y.size**0.5)


def pytorch_gradients(original, model, feeds, dy):
    """For each weight of the file that is one of the original's, as it is or transposed."""
    for block in original.modules():  # As the exporters do.
        if isinstance(norm := getattr(block, "normalization", None), torch.nn.BatchNorm2d):
            block.convolution = torch.nn.utils.fuse_conv_bn_eval(block.convolution, norm)
            block.normalization = torch.nn.Identity()
    wide = [torch.from_numpy(x.astype(float) if x.dtype.kind == "f" else x) for x in feeds.values()]
    original.requires_grad_().double()(*wide).backward(torch.from_numpy(dy).double())

    def is_same(a, b):
        return a.shape == b.shape and all(np.allclose(a[:n], b[:n], 1e-5, 1e-6) for n in (1, None))

    weights, gradients = weights_of(model), {}
    for parameter in (x for x in original.parameters() if x.grad is not None):
        weight = parameter.detach().numpy()
        turns = [np.asarray, np.transpose][: 1 + (weight.ndim == 2)]
        copies = [
            (name, turn)
            for turn in turns
            for name, x in weights.items()
            if is_same(x, turn(weight))
        ]
        if len(copies) == 1:  # Else the file has split it, and each part gets its own gradient.
            ((name, turn),) = copies
            gradients[name] = gradients.get(name, 0) + turn(parameter.grad.numpy())
    return gradients


def assert_slopes_match_onnxruntime(path, model, feeds, dy, gradients, names):
    """Finite differences in float32, along each gradient itself, where the slope is steepest."""
    proto, output = onnx.load(path), next(iter(model.outputs))
    for node in [x for x in proto.graph.node if x.op_type == "Constant" and x.output[0] in names]:
        proto.graph.initializer.append(
            onnx.numpy_helper.from_array(model.parameters[node.output[0]].numpy(), node.output[0])
        )
        proto.graph.node.remove(node)
    for name in set(names) - {x.name for x in proto.graph.input}:
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, 1, gradients[name].shape))
    session = session_of(proto)
    size = np.linalg.norm(session.run([output], feeds)[0] * dy)
    for name in names:
        weight, steepness = model.parameters[name].numpy(), np.linalg.norm(gradients[name])
        errors = []
        for share in (3e-2, 3e-3, 3e-4):  # Curvature spoils a long step, and rounding a short one.
            step = np.float32(share * size / steepness**2) * gradients[name]
            ahead, behind = (
                session.run([output], feeds | {name: weight + x})[0] for x in (step, -step)
            )
            errors.append(abs(((ahead.astype(float) - behind) * dy).sum() / (2 * share * size) - 1))
            if errors[-1] < 0.01:
                break
        assert min(errors) < 0.01, (name, errors)


def in_float64(path):
    proto = onnx.load(path)
    attributes = [x for node in proto.graph.node for x in node.attribute]
    for tensor in [*proto.graph.initializer, *(x.t for x in attributes if x.HasField("t"))]:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            array = onnx.numpy_helper.to_array(tensor).astype(float)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    for x in attributes:
        if x.name in ("to", "dtype") and x.i == onnx.TensorProto.FLOAT:
            x.i = onnx.TensorProto.DOUBLE
    for port in (x.type.tensor_type for x in (*proto.graph.input, *proto.graph.output)):
        if port.elem_type == onnx.TensorProto.FLOAT:
            port.elem_type = onnx.TensorProto.DOUBLE
    return proto


def assert_trains_and_saves(model, feeds, other_feeds, path):
    name, y = next(iter(model.run(feeds).items()))
    target = y / 2
    gradients = model.vjp(feeds, {name: 2 * (y - target) / y.size})
    # A step that would lower the loss by 0.1% if it were linear.
    rate = (
        1e-3 * np.mean((y - target) ** 2) / sum(np.linalg.norm(x) ** 2 for x in gradients.values())
    )
    trainer = og.Trainer(model, lambda t: og.mse(t[name], t["target"]), og.optim.SGD(float(rate)))
    losses = [trainer.step(feeds | {"target": target}) for _ in range(4)]
    assert losses == sorted(set(losses), reverse=True)
    model.save(path)
    assert relative_error(model.run(other_feeds)[name], judge(path, other_feeds)[name]) < 1e-3


@pytest.mark.parametrize("exporter", ["script", "dynamo"])
@pytest.mark.parametrize("name", ORIGINALS)
def test_exported(name, exporter, tmp_path):
    path, feeds, original = (
        exported(name, exporter),
        ORIGINALS[name].feeds(2),
        ORIGINALS[name].build(),
    )
    model = og.load(path)
    y = model.run(feeds)["y"]
    assert relative_error(y, judge(path, feeds)["y"]) < 1e-4

    found = op_names(model.runner().graph(feeds, after="recognise"))
    assert set(RECOGNISED.get(name, "").split()) <= set(found)
    assert not {"Softmax", "Erf", "Tanh"}.intersection(found if name in RECOGNISED else ())

    # Complete. Folding BatchNorm away, or dropping an unused token, loses under 1% of the weights.
    count = sum(x.storage.size for x in model.parameters.values())
    assert count >= 0.99 * sum(x.numel() for x in original.parameters())
    dy = cotangent_for(y)
    gradients, expected = model.vjp(feeds, {"y": dy}), pytorch_gradients(original, model, feeds, dy)
    largest = max(map(np.linalg.norm, gradients.values()))
    # In ResNet, a ReLU that float32 rounds to the other side of 0 moves every earlier gradient.
    tolerance = 2e-2 if name == "resnet50" else 1e-3
    for key, gradient in expected.items():
        assert (
            np.linalg.norm(gradients[key] - gradient)
            < tolerance * np.linalg.norm(gradient) + 1e-6 * largest
        ), key
    assert_slopes_match_onnxruntime(
        path, model, feeds, dy, gradients, [x for x in gradients if x not in expected]
    )
    assert_trains_and_saves(model, feeds, ORIGINALS[name].feeds(3), tmp_path / "tuned.onnx")


def test_piper(tmp_path):
    def speech(size, length):
        """With no noise, so that onnxruntime's random numbers do not matter."""
        lengths = np.arange(length, length - size, -1)
        return {
            "input": ids(size, length, 100),
            "input_lengths": lengths,
            "scales": np.array([0, 1, 0], "f4"),
        }

    path = hf_hub_download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )
    model, feeds = og.load(path), speech(2, 9)
    y = model.run(feeds)["output"]
    assert relative_error(y, judge(path, feeds)["output"]) < 1e-3
    dy = cotangent_for(y)
    gradients = model.vjp(feeds, {"output": dy})
    largest = max(map(np.linalg.norm, gradients.values()))
    # A key's bias has no effect on attention. Everything else must have a gradient.
    flat = [name for name, x in gradients.items() if np.linalg.norm(x) < 1e-6 * largest]
    assert all(name.endswith("conv_k.bias") for name in flat), flat
    # Durations are rounded up, so no gradient reaches the network that predicts them.
    unreached = {name for name, why in model.frozen.items() if why == "no gradient reaches it"}
    assert all(re.search(r"^dp\.|Constant|onnx::Exp", name) for name in unreached)
    # Its many leaky ReLUs leave float32 no step that is both short enough and long enough.
    wide = og.load(in_float64(path))
    for name in gradients:
        if name not in flat:
            step = 1e-8 * gradients[name].astype(float) / np.linalg.norm(gradients[name])
            weight = wide.parameters[name].numpy()
            sums = []
            for moved in (weight + step, weight - step, weight):
                wide.parameters[name].assign(moved)
                sums += [] if moved is weight else [(wide.run(feeds)["output"] * dy).sum()]
            slope = (sums[0] - sums[1]) / 2e-8
            assert slope == pytest.approx(np.linalg.norm(gradients[name]), 0.01), name
    assert_trains_and_saves(model, feeds, speech(3, 12), tmp_path / "tuned.onnx")

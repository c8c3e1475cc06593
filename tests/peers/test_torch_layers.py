"""Each layer of og.nn beside PyTorch's, with its weights: values, gradients and statistics."""

import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_close, normal
from torch.nn.utils import rnn

import onnxgrad as og
from onnxgrad import nn
from onnxgrad.transforms import tree

T = torch.nn
LENGTHS = np.array([5, 2, 4])
REAL = np.arange(5) < LENGTHS[:, None]
FUTURE = torch.ones(5, 5, dtype=bool).triu(1)


def call(layer, *xs):
    return layer(*xs)


def compare(ours, theirs, shapes, our_call=call, their_call=call):
    torch.manual_seed(0)
    for x in theirs.parameters():  # Ones and zeros would hide a weight that is not used.
        T.init.normal_(x, std=0.4)
    ours.load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = tree.flatten(their_call(theirs, *inputs))[0]
    sum(torch.sin(y).sum() for y in expected).backward()

    def loss(layer, xs):
        ys = tree.flatten(our_call(layer, *xs))[0]
        return sum(og.sin(y).sum() for y in ys), ys

    with og.training():
        (by_name, by_input), ys = og.grad(loss, (0, 1), has_aux=True)(ours, arrays)
    assert_close(ys, [y.detach().numpy() for y in expected], 2e-5)
    assert_close(by_input, [x.grad.numpy() for x in inputs], 1e-4)
    named = dict(theirs.named_parameters())
    assert by_name.keys() == named.keys()
    assert_close(by_name, {name: named[name].grad.numpy() for name in by_name}, 1e-4)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "shapes"),
    [
        ("Linear", (5, 3), {}, [(2, 4, 5)]),
        ("Linear", (5, 3), {"bias": False}, [(5,)]),
        ("Conv1d", (4, 6, 4), {"padding": "same", "groups": 2}, [(2, 4, 9)]),
        ("Conv2d", (3, 5, (3, 2), 2, (1, 0), (1, 2)), {}, [(2, 3, 8, 9)]),
        ("Conv2d", (3, 5, 3), {"bias": False}, [(3, 6, 6)]),
        ("Conv3d", (2, 3, 2), {}, [(1, 2, 4, 3, 5)]),
        ("ConvTranspose1d", (4, 6, 3, 2, 0, 1, 2), {}, [(2, 4, 5)]),
        ("ConvTranspose2d", (3, 2, 3, 2, 1, (1, 0)), {}, [(2, 3, 4, 5)]),
        ("MaxPool2d", (3, 2, 1), {}, [(2, 3, 7, 8)]),
        ("MaxPool1d", (2,), {}, [(3, 7)]),
        ("AvgPool2d", (3, 2, 1), {}, [(2, 3, 7, 8)]),
        ("LayerNorm", ((4, 5),), {}, [(2, 4, 5)]),
        ("LayerNorm", (5,), {"elementwise_affine": False}, [(5,)]),
        ("RMSNorm", (5,), {}, [(3, 5)]),
        ("GroupNorm", (2, 6), {}, [(2, 6, 5)]),
        ("Flatten", (), {}, [(2, 3, 4)]),
        ("GELU", ("tanh",), {}, [(7,)]),
        ("RNNCell", (3, 4), {"nonlinearity": "relu"}, [(2, 3), (2, 4)]),
        ("GRUCell", (3, 4), {}, [(3,), (4,)]),
        ("LSTMCell", (3, 4), {}, [(2, 3)]),
        ("RNN", (3, 4, 2), {"batch_first": False, "bias": False}, [(5, 2, 3), (2, 2, 4)]),
        ("GRU", (3, 4), {"batch_first": True, "bidirectional": True}, [(5, 3), (2, 4)]),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_layers_of_the_same_name(name, arguments, options, shapes):
    ours, theirs = (getattr(x, name)(*arguments, **options) for x in (nn, T))
    compare(ours, theirs, shapes)


def test_instance_norm():
    compare(nn.InstanceNorm(3, affine=True), T.InstanceNorm2d(3, affine=True), [(2, 3, 4, 5)])


@pytest.mark.parametrize(
    ("kind", "shape"), [(T.BatchNorm1d, (6, 3)), (T.BatchNorm2d, (2, 3, 4, 5))]
)
def test_batch_norm_in_training_and_after(kind, shape):
    ours, theirs = nn.BatchNorm(3, momentum=0.3), kind(3, momentum=0.3)
    compare(ours, theirs, [shape])
    assert_close(ours.running_var, theirs.running_var.numpy())
    x = normal(*shape, seed=9)
    assert_close(ours(x), theirs.eval()(torch.tensor(x)).detach().numpy())


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_deep_bidirectional_layers_on_padded_sequences(name):
    def state(parts):
        return parts if name == "LSTM" else parts[0]

    def packed(layer, x, *parts):
        y, final = layer(rnn.pack_padded_sequence(x, LENGTHS, True, False), state(parts))
        return rnn.pad_packed_sequence(y, True)[0], final

    ours, theirs = (
        getattr(x, name)(3, 4, 2, bidirectional=True, batch_first=True) for x in (nn, T)
    )
    shapes = [(3, 5, 3)] + [(4, 3, 4)] * (1 + (name == "LSTM"))
    compare(ours, theirs, shapes, lambda layer, x, *s: layer(x, state(s), LENGTHS), packed)


def test_cross_attention_with_padding_and_a_bias():
    padding = torch.tensor(np.where(REAL, 0, -np.inf).astype("f4"))
    compare(
        nn.MultiHeadAttention(8, 2),
        T.MultiheadAttention(8, 2, batch_first=True),
        [(3, 4, 8), (3, 5, 8), (3, 5, 8), (4, 5)],
        lambda layer, *xs: layer(*xs[:3], key_mask=REAL, mask=xs[3], return_weights=True),
        lambda layer, *xs: layer(*xs[:3], padding, attn_mask=xs[3], average_attn_weights=False),
    )


@pytest.mark.parametrize(("norm_first", "shape"), [(False, (3, 5, 8)), (True, (5, 8))])
def test_a_causal_transformer_layer(norm_first, shape):
    arguments = 8, 2, 12, 0.0, "gelu"
    compare(
        nn.TransformerEncoderLayer(*arguments, norm_first=norm_first),
        T.TransformerEncoderLayer(*arguments, norm_first=norm_first, batch_first=True),
        [shape],
        lambda layer, x: layer(x, causal=True),
        lambda layer, x: layer(x, FUTURE),
    )


def test_weights_go_both_ways_and_training_agrees(tmp_path):
    def layers(x, norm):
        return x.Conv2d(2, 4, 3, bias=False), norm(4), x.ReLU(), x.Flatten(), x.Linear(36, 3)

    ours = nn.Sequential(*layers(nn, nn.BatchNorm))
    theirs = T.Sequential(*layers(T, T.BatchNorm2d))
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "start.safetensors")
    ours.load(tmp_path / "start.safetensors")
    trainer = og.Trainer(ours, optimizer=og.optim.SGD(0.1))
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    for step in range(4):
        x, label = normal(6 + step, 2, 5, 5), np.arange(6 + step) % 3
        optimizer.zero_grad()
        loss = T.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(label))
        loss.backward()
        optimizer.step()
        assert trainer.step({"x": x, "label": label}) == pytest.approx(loss.item(), 1e-4)
    ours.save(tmp_path / "end.safetensors")
    for name, x in safetensors.torch.load_file(tmp_path / "end.safetensors").items():
        assert_close(x.numpy(), theirs.state_dict()[name].numpy(), 1e-4)

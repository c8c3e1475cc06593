"""The benchmark networks as PyTorch has them. onnxgrad gets them as exported files."""

import itertools
import warnings

import torch
from torch import nn


def mlp(widths, activation, dropout):
    layers = []
    for inputs, outputs in itertools.pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs), activation()] + [nn.Dropout(dropout)] * (dropout > 0)
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def small_mlp(dropout):
    return mlp([64, 128, 128, 10], nn.Sigmoid, 2 * dropout)


def wide_mlp(dropout):
    return mlp([784, 512, 512, 10], nn.ReLU, 0)


def cnn(dropout):
    layers = []
    for inputs, outputs in ((1, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def normalised_conv(inputs, outputs, size, stride):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = normalised_conv(inputs, outputs, 3, stride)
        self.second = normalised_conv(outputs, outputs, 3, 1)
        self.shortcut = normalised_conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


def resnet18(dropout):
    layers = [normalised_conv(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [Residual(inputs, outputs, outputs // inputs), Residual(outputs, outputs, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


class Encoder(nn.Module):
    """BERT with a classifier on the mean token."""

    def __init__(self, dropout, layers, width, heads, vocabulary):
        import transformers

        super().__init__()
        config = transformers.BertConfig(
            vocab_size=vocabulary,
            hidden_size=width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            intermediate_size=4 * width,
            hidden_dropout_prob=dropout,
            attention_probs_dropout_prob=dropout,
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False)
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        mask = torch.where(x == 0, torch.finfo(torch.float32).min, 0.0)[:, None, None]
        hidden = self.bert.embeddings(x, token_type_ids=torch.zeros_like(x))
        return self.head(self.bert.encoder(hidden, mask).last_hidden_state.mean(1))


def minilm(dropout):
    return Encoder(dropout, layers=6, width=384, heads=12, vocabulary=30522)


def deep_transformer(dropout):
    return Encoder(dropout, layers=12, width=256, heads=8, vocabulary=1000)


def build(name, dropout):
    """The same weights in every process."""
    torch.manual_seed(0)
    return globals()[name](dropout)


def export(model, example, path, training=True):
    """With a dynamic batch axis, and for token ids a dynamic length."""
    axes = {0: "batch"} if example.is_floating_point() else {0: "batch", 1: "length"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            (example,),
            path,
            dynamo=False,
            opset_version=17,
            input_names=["x"],
            output_names=["logits"],
            dynamic_axes={"x": axes, "logits": {0: "batch"}},
            training=torch.onnx.TrainingMode.TRAINING if training else torch.onnx.TrainingMode.EVAL,
            do_constant_folding=not training,
        )

"""Real networks in PyTorch, and their files from both of its exporters."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from support import normal
from torch import nn

FOLDER = Path(os.environ.get("ONNXGRAD_ZOO", "build/zoo"))


class Published(nn.Module):
    """A published model as a function of tensors by position, with one result."""

    def __init__(self, kind, name, inputs, result, **options):
        super().__init__()
        self.model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
        self.inputs, self.result, self.options = inputs, result, options

    def forward(self, first, second=None):
        given = dict(zip(self.inputs, (first, second), strict=False))
        if "decoder_input_ids" in given:  # Without a mask it takes a path that cannot be exported.
            given["decoder_attention_mask"] = torch.ones_like(second)
        return getattr(self.model(**given, **self.options), self.result)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(500, 32)
        self.lstm = nn.LSTM(32, 48, num_layers=2, bidirectional=True, batch_first=True)
        self.tags = nn.Linear(96, 9)

    def forward(self, first):
        return self.tags(self.lstm(self.words(first))[0])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [(3, 16), (16, 32), (32, 64), (64, 32), (48, 16)]
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(4, b), nn.SiLU())
            for a, b in widths
        )
        self.up, self.head = nn.ConvTranspose2d(64, 32, 2, stride=2), nn.Conv2d(16, 2, 1)
        for parameter in self.parameters():  # Exporters merge tensors that are equal.
            parameter.data += torch.randn_like(parameter) / 50

    def forward(self, first):
        top = self.blocks[0](first)
        middle = self.blocks[1](nn.functional.max_pool2d(top, 2))
        bottom = self.blocks[2](nn.functional.max_pool2d(middle, 2))
        x = self.blocks[3](torch.cat([self.up(bottom), middle], 1))
        x = nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
        return self.head(self.blocks[4](torch.cat([x, top], 1)))


def ids(size, length=9, vocabulary=500):
    return np.random.default_rng([size, length]).integers(0, vocabulary, (size, length))


def text(size):
    mask = np.ones((size, 7 + size), np.int64)
    mask[0, -2:] = 0
    return [ids(size, 7 + size), mask]


def language_model(name):
    inputs = ["input_ids", "attention_mask"]
    return lambda: Published("AutoModelForCausalLM", name, inputs, "logits", use_cache=False)


def images(size):
    return [normal(size, 3, 224, 224)]


@dataclass
class Original:
    make: object
    inputs: object  #: For a batch size.
    lengths: tuple = ()  #: The inputs whose second axis is dynamic too.

    def feeds(self, size):
        return dict(zip(["first", "second"], self.inputs(size), strict=False))

    def build(self):
        torch.manual_seed(0)
        return self.make().eval()


ORIGINALS = {
    "distilgpt2": Original(language_model("distilbert/distilgpt2"), text, ("first", "second")),
    "smollm2": Original(
        language_model("HuggingFaceTB/SmolLM2-135M-Instruct"), text, ("first", "second")
    ),
    "resnet50": Original(
        lambda: Published(
            "AutoModelForImageClassification", "microsoft/resnet-50", ["pixel_values"], "logits"
        ),
        images,
    ),
    "dinov2": Original(
        lambda: Published("AutoModel", "facebook/dinov2-small", ["pixel_values"], "pooler_output"),
        images,
    ),
    "whisper": Original(
        lambda: Published(
            "AutoModelForSpeechSeq2Seq",
            "openai/whisper-tiny",
            ["input_features", "decoder_input_ids"],
            "logits",
            use_cache=False,
        ),
        lambda size: [normal(size, 80, 3000), ids(size, 4 + size)],
        ("second",),
    ),
    "tagger": Original(Tagger, lambda size: [ids(size)]),
    "unet": Original(UNet, lambda size: [normal(size, 3, 32, 40)]),
}


def exported(name, exporter):
    """The file's path. It is made once and kept."""
    original, path = ORIGINALS[name], FOLDER / f"{name}-{exporter}" / "model.onnx"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    feeds = original.feeds(2)
    axes = {key: {0: "batch"} | ({1: "length"} if key in original.lengths else {}) for key in feeds}
    options = (
        {"dynamic_shapes": axes}
        if exporter == "dynamo"
        else {"dynamic_axes": axes, "opset_version": 17}
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            original.build(),
            tuple(map(torch.from_numpy, feeds.values())),
            path,
            input_names=list(feeds),
            output_names=["y"],
            dynamo=exporter == "dynamo",
            **options,
        )
    return path

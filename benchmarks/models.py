"""The benchmark networks as PyTorch has them. The other engines get them as exported files."""

import itertools
import warnings

import torch
from torch import nn


def mlp(workload, activation):
    layers = []
    for inputs, outputs in itertools.pairwise([workload.shape[1], *workload.widths]):
        layers += [nn.Linear(inputs, outputs), activation()]
        layers += [nn.Dropout(workload.dropout)] * (workload.dropout > 0)
    return nn.Sequential(*layers, nn.Linear(outputs, workload.classes))


def small_mlp(workload):
    return mlp(workload, nn.Sigmoid)


def wide_mlp(workload):
    return mlp(workload, nn.ReLU)


def cnn(workload):
    (_, colours, height, width), (*channels, hidden), layers = workload.shape, workload.widths, []
    for inputs, outputs in itertools.pairwise([colours, *channels]):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(outputs * (height // 4) * (width // 4), hidden), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden, workload.classes))


def normalised_conv(inputs, outputs, size, stride=1, groups=1, then=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), then(inplace=True))


def pooled_classifier(layers, inputs, classes):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


class Residual(nn.Module):
    def __init__(self, layers, shortcut):
        super().__init__()
        self.layers, self.shortcut = nn.Sequential(*layers), shortcut

    def forward(self, x):
        return self.layers(x) + self.shortcut(x)


def resnet(workload, depths, expansion, block):
    inputs = workload.widths[0]
    layers = [normalised_conv(3, inputs, 7, 2), nn.MaxPool2d(3, 2, 1)]
    for stage, (width, depth) in enumerate(zip(workload.widths, depths, strict=True)):
        for stride in [2 if stage else 1] + [1] * (depth - 1):
            outputs, shortcut = width * expansion, nn.Identity()
            if (inputs, stride) != (outputs, 1):
                shortcut = normalised_conv(inputs, outputs, 1, stride, then=nn.Identity)
            layers += [Residual(block(inputs, width, stride), shortcut), nn.ReLU(inplace=True)]
            inputs = outputs
    return pooled_classifier(layers, inputs, workload.classes)


def resnet18(workload):
    def block(inputs, width, stride):
        yield normalised_conv(inputs, width, 3, stride)
        yield normalised_conv(width, width, 3, then=nn.Identity)

    return resnet(workload, (2, 2, 2, 2), 1, block)


def resnet50(workload):
    def block(inputs, width, stride):
        yield normalised_conv(inputs, width, 1)
        yield normalised_conv(width, width, 3, stride)
        yield normalised_conv(width, 4 * width, 1, then=nn.Identity)

    return resnet(workload, (3, 4, 6, 3), 4, block)


def mobilenet(workload):
    """MobileNetV2."""
    inputs, *widths, last = workload.widths
    layers = [normalised_conv(3, inputs, 3, 2, then=nn.ReLU6)]
    stages = [(1, 1, 1), (6, 2, 2), (6, 3, 2), (6, 4, 2), (6, 3, 1), (6, 3, 2), (6, 1, 1)]
    for outputs, (expansion, depth, stride) in zip(widths, stages, strict=True):
        for number in range(depth):
            wide = inputs * expansion
            block = [normalised_conv(inputs, wide, 1, then=nn.ReLU6)] if expansion > 1 else []
            block += [
                normalised_conv(wide, wide, 3, 1 if number else stride, wide, nn.ReLU6),
                normalised_conv(wide, outputs, 1, then=nn.Identity),
            ]
            layers += [Residual(block, nn.Identity())] if number else block
            inputs = outputs
    layers += [normalised_conv(inputs, last, 1, then=nn.ReLU6)]
    return pooled_classifier(layers, last, workload.classes)


def double_conv(inputs, outputs):
    return nn.Sequential(normalised_conv(inputs, outputs, 3), normalised_conv(outputs, outputs, 3))


class Level(nn.Module):
    """One resolution of a U-Net, and within it all the coarser ones."""

    def __init__(self, inputs, widths, sides):
        super().__init__()
        width, *inner = widths
        self.first = double_conv(inputs, width)
        halves, odd = zip(*[divmod(side, 2) for side in sides], strict=True)
        self.coarser = nn.Sequential(
            nn.MaxPool2d(2),
            Level(width, inner, halves) if inner[1:] else double_conv(width, inner[0]),
            nn.ConvTranspose2d(inner[0], width, 2, stride=2, output_padding=odd),
        )
        self.last = double_conv(2 * width, width)

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([x, self.coarser(x)], 1))


def unet(workload):
    levels = Level(3, workload.widths, workload.shape[2:])
    return nn.Sequential(levels, nn.Conv2d(workload.widths[0], workload.classes, 1))


class Tagger(nn.Module):
    def __init__(self, workload):
        super().__init__()
        embedding, width = workload.widths
        self.words = nn.Embedding(workload.vocabulary, embedding)
        self.lstm = nn.LSTM(embedding, width, num_layers=2, batch_first=True)
        self.tags = nn.Linear(width, workload.classes)

    def forward(self, x):
        return self.tags(self.lstm(self.words(x))[0])


class Encoder(nn.Module):
    """BERT with a classifier on the mean token."""

    def __init__(self, workload, layers):
        import transformers

        super().__init__()
        heads, size, hidden = workload.widths
        config = transformers.BertConfig(
            vocab_size=workload.vocabulary,
            hidden_size=heads * size,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            intermediate_size=hidden,
            hidden_dropout_prob=workload.dropout,
            attention_probs_dropout_prob=workload.dropout,
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False)
        self.head = nn.Linear(heads * size, workload.classes)

    def forward(self, x):
        hidden = self.bert.embeddings(x, token_type_ids=torch.zeros_like(x))
        mask = torch.where(x == 0, torch.finfo(torch.float32).min, 0.0).to(hidden.dtype)
        hidden = self.bert.encoder(hidden, mask[:, None, None]).last_hidden_state
        return self.head(hidden.mean(1))


def minilm(workload):
    return Encoder(workload, layers=6)


def deep_transformer(workload):
    return Encoder(workload, layers=12)


class Decoder(nn.Module):
    """GPT-2 with six layers, whose output layer is its embedding."""

    def __init__(self, workload):
        import transformers

        super().__init__()
        heads, size, hidden = workload.widths
        config = transformers.GPT2Config(
            vocab_size=workload.vocabulary,
            n_embd=heads * size,
            n_layer=6,
            n_head=heads,
            n_inner=hidden,
            use_cache=False,
            **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], float(workload.dropout)),
        )
        self.gpt = transformers.GPT2LMHeadModel(config)

    def forward(self, x):
        return self.gpt(x, attention_mask=torch.ones_like(x)).logits


class VisionTransformer(nn.Module):
    """DINOv2 with a classifier on the class token."""

    def __init__(self, workload):
        import transformers

        super().__init__()
        heads, size = workload.widths
        config = transformers.Dinov2Config(
            hidden_size=heads * size,
            num_attention_heads=heads,
            image_size=518,
            use_mask_token=False,
        )
        self.dino = transformers.Dinov2Model(config)
        self.head = nn.Linear(heads * size, workload.classes)

    def forward(self, x):
        return self.head(self.dino(x).pooler_output)


lstm, distilgpt2, dinov2 = Tagger, Decoder, VisionTransformer


def build(workload):
    """The same weights in every process."""
    torch.manual_seed(0)
    return globals()[workload.name.replace("-", "_")](workload)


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

"""The encoder of `benchmarks.models`, written with og.nn. It takes its weights from the export."""

import numpy as np

import onnxgrad as og
from benchmarks.workloads import LEARNING_RATE
from onnxgrad import nn

EPSILON, PLACES, LAYERS = 1e-12, 512, 6


class Block(nn.Module):
    def __init__(self, heads, size, hidden, ratio):
        width = heads * size
        self.attention = nn.MultiHeadAttention(width, heads, ratio)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.norms = [nn.LayerNorm(width, EPSILON) for _ in range(2)]
        self.dropout = nn.Dropout(ratio)

    def forward(self, x, mask):
        x = self.norms[0](x + self.dropout(self.attention(x, key_mask=mask)))
        return self.norms[1](x + self.dropout(self.down(og.gelu(self.up(x)))))


class Encoder(nn.Module):
    def __init__(self, workload):
        width = workload.widths[0] * workload.widths[1]
        self.tables = [nn.Embedding(n, width) for n in (workload.vocabulary, PLACES, 2)]
        self.norm, self.dropout = nn.LayerNorm(width, EPSILON), nn.Dropout(workload.dropout)
        self.blocks = [Block(*workload.widths, workload.dropout) for _ in range(LAYERS)]
        self.head = nn.Linear(width, workload.classes)

    def forward(self, x):
        words, places, kinds = self.tables
        hidden = words(x) + kinds(og.zeros_like(x)) + places(og.arange(x.shape[1]))
        hidden = self.dropout(self.norm(hidden))
        for block in self.blocks:
            hidden = block(hidden, x != 0)
        return self.head(hidden.mean(1))


def _weights(exported):
    sources = {"head.": ["head"], "norm.": ["bert.embeddings.LayerNorm"]}
    for n, table in enumerate(["word", "position", "token_type"]):
        sources[f"tables.{n}."] = [f"bert.embeddings.{table}_embeddings"]
    block = {
        "attention.in_proj_": [f"attention.self.{x}" for x in ("query", "key", "value")],
        "attention.out_proj.": ["attention.output.dense"],
        "norms.0.": ["attention.output.LayerNorm"],
        "up.": ["intermediate.dense"],
        "down.": ["output.dense"],
        "norms.1.": ["output.LayerNorm"],
    }
    for n in range(LAYERS):
        for ours, theirs in block.items():
            sources[f"blocks.{n}.{ours}"] = [f"bert.encoder.layer.{n}.{x}" for x in theirs]
    return {
        ours + kind: np.concatenate([exported[f"{x}.{kind}"] for x in theirs])
        for ours, theirs in sources.items()
        for kind in ("weight", "bias")
        if f"{theirs[0]}.{kind}" in exported
    }


def training(workload, folder):
    module = Encoder(workload)
    module.load_state_dict(_weights(og.load(workload.path(folder)).parameters))
    return og.Trainer(module, "cross_entropy", og.optim.AdamW(LEARNING_RATE)).step

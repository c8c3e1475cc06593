"""Fine-tune the published all-MiniLM-L6-v2 file on labelled text, with a loss written in Python.

    pip install huggingface_hub tokenizers
    python examples/minilm_text.py [TABLE.csv] [-o tuned.onnx]

The table has the columns `text` and `label`; the default, reviews.csv, is a small model-written and
model-labelled sample. The model stays a sentence encoder: the loss draws each
sentence's embedding toward a learnt prototype of its class. It is scored as encoders are used, by
giving each held-out sentence the class whose mean training embedding is nearest.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxgrad as og

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS, SHARPNESS = 64, 10.0

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("table", nargs="?", type=Path, default=Path(__file__).with_name("reviews.csv"))
parser.add_argument("-o", "--output", default="tuned.onnx")
parser.add_argument("--epochs", type=int, default=6)
options = parser.parse_args()

with options.table.open(encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))
classes, labels = np.unique([row["label"] for row in rows], return_inverse=True)
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_truncation(MAX_TOKENS)
tokenizer.enable_padding()
encoded = tokenizer.encode_batch([row["text"] for row in rows])
data = {
    "input_ids": np.array([x.ids for x in encoded]),
    "attention_mask": np.array([x.attention_mask for x in encoded]),
    "token_type_ids": np.array([x.type_ids for x in encoded]),
    "label": labels,
}
held_out = np.arange(len(rows)) % 8 < 2
test, train = ({name: x[part] for name, x in data.items()} for part in (held_out, ~held_out))

model = og.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))


def unit(x):
    return x / og.sqrt((x * x).sum(-1, keepdims=True))


def embed(tensors):
    mask = tensors["attention_mask"][..., None]
    return unit((tensors["last_hidden_state"] * mask).sum(1))


@og.jit
def embed_batch(inputs):
    return embed(inputs | model(inputs))


def embeddings(examples):
    starts = range(0, len(examples["label"]), 64)
    batches = [{name: examples[name][at : at + 64] for name in model.inputs} for at in starts]
    return np.concatenate([embed_batch(batch).numpy() for batch in batches])


def class_means():
    found = embeddings(train)
    return unit(og.tensor([found[train["label"] == c].mean(0) for c in range(len(classes))]))


def accuracy():
    return ((embeddings(test) @ class_means().numpy().T).argmax(1) == test["label"]).mean()


# A parameter that the loss uses is trained along with the model's own.
prototypes = og.Parameter(class_means())


def loss(tensors):
    return og.cross_entropy(SHARPNESS * embed(tensors) @ unit(prototypes).T, tensors["label"])


trainer = og.Trainer(model, loss, og.optim.AdamW(5e-5))
print(f"held out, before: loss {trainer.evaluate(test)['loss']:.3f}, accuracy {accuracy():.1%}")
trainer.fit(train, epochs=options.epochs, batch_size=16, progress=True)
print(f"held out, after: loss {trainer.evaluate(test)['loss']:.3f}, accuracy {accuracy():.1%}")
model.save(options.output)
print(f"wrote {options.output}")

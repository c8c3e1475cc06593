"""Make a sentiment classifier of the published all-MiniLM-L6-v2 file.

    pip install "onnxgrad[data]" huggingface_hub
    python examples/text_classifier.py [TABLE.csv]

The table has a column of texts and one of two labels. The default, reviews.csv, is a small
model-written and model-labelled sample. As one command, with tokenizer.json beside the model:

    onnxgrad train model.onnx reviews.csv -o tuned.onnx --classes 2 --validation 0.25
"""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

import onnxgrad as og

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
table = sys.argv[1] if sys.argv[1:] else Path(__file__).with_name("reviews.csv")

model = og.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
model.add_head(2)
data = og.data.read(table, model, tokenizer=hf_hub_download(REPOSITORY, "tokenizer.json"))
print(*data.notes, sep="\n")
train, test = data.split(0.25)

# The new head has everything to learn, and the encoder much to lose.
optimizer = og.optim.AdamW(5e-5, groups={"head.*": {"lr": 1e-3}})
trainer = og.Trainer(model, "cross_entropy", optimizer)
print(f"held out, before: accuracy {trainer.evaluate(test)['accuracy']:.1%}")
trainer.fit(train, epochs=4, batch_size=16, progress=True)
print(f"held out, after: accuracy {trainer.evaluate(test)['accuracy']:.1%}")

model.save("tuned.onnx")
print("wrote tuned.onnx, with its classes and tokenizer: try onnxgrad run tuned.onnx TABLE.csv")

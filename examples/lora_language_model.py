"""Teach a small language model the style of some texts, with low-rank adapters.

    pip install "onnxgrad[data]"
    python examples/lora_language_model.py smollm2/model.onnx [TEXTS.txt]

The model may have key-value cache inputs, and tokenizer.json lies beside it. The default texts,
reviews.csv, are a small model-written sample. As one command:

    onnxgrad train smollm2/model.onnx texts.txt -o tuned.onnx --lora 8 --loss next_token
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import onnxgrad as og

path = Path(sys.argv[1])
texts = sys.argv[2] if sys.argv[2:] else Path(__file__).with_name("reviews.csv")
tokenizer = Tokenizer.from_file(str(path.with_name("tokenizer.json")))


def continued(model, prompt, tokens=10):
    """Greedy decoding. With no cache fed, the model reads the whole text at each step."""
    ids = tokenizer.encode(prompt).ids
    for _ in range(tokens):
        feeds = {"input_ids": [ids], "attention_mask": np.ones((1, len(ids)), int)}
        ids.append(int(model.run(feeds, ["logits"])["logits"][0, -1].argmax()))
    return tokenizer.decode(ids)


model = og.load(path)
model.add_lora(["*q_proj*", "*v_proj*"], rank=8)
data = og.data.read(texts, model, loss="next_token", ignore=[] if sys.argv[2:] else ["label"])
train, test = data.split(0.2)
trainer = og.Trainer(model, "next_token", og.optim.AdamW(1e-3))
print(f"before: held-out loss {trainer.evaluate(test)['loss']:.3f}, {continued(model, 'The')!r}")
trainer.fit(train, epochs=2, batch_size=8, progress=True)
print(f"after: held-out loss {trainer.evaluate(test)['loss']:.3f}, {continued(model, 'The')!r}")

model.save("tuned.onnx")
print("wrote tuned.onnx: the same graph, with the adapters merged into its weights")

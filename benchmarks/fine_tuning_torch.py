"""The jobs of fine_tuning.py as a PyTorch script, from the user's files to saved weights.

It takes the batches and the new head that onnxgrad takes, so that only the engines differ. The
ONNX files have no dropout and no batch normalisation left, so neither has this.
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.fine_tuning_jobs import IMAGE_SIZE, JOBS, MINILM, RANK, RESNET, SMOLLM2, WARMUP


def resnet18():
    """timm's pretrained weights, with batch normalisation folded in as an export has it."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from benchmarks import models
    from benchmarks.workloads import Workload

    network = models.resnet18(Workload("resnet18", (1, 3, 1, 1), (64, 128, 256, 512))).eval()
    weights = load_file(hf_hub_download(RESNET, "model.safetensors"))
    pairs = [("conv1", "bn1")]
    for block in (f"layer{stage}.{n}" for stage in range(1, 5) for n in range(2)):
        pairs += [(f"{block}.conv{n}", f"{block}.bn{n}") for n in (1, 2)]
        pairs += [(f"{block}.downsample.0", f"{block}.downsample.1")]
    layers = [x for x in network.modules() if isinstance(next(x.children(), None), nn.Conv2d)]
    for layer, names in zip(layers, [x for x in pairs if f"{x[0]}.weight" in weights], strict=True):
        for module, name in zip(layer, names, strict=False):
            module.load_state_dict({x: weights[f"{name}.{x}"] for x in module.state_dict()})
        layer[0], layer[1] = nn.utils.fuse_conv_bn_eval(layer[0], layer[1]), nn.Identity()
    network[-1] = nn.Linear(512, 1000)
    network[-1].load_state_dict({x: weights[f"fc.{x}"] for x in ("weight", "bias")})
    return network


def new_head(plan):
    head = nn.Linear(*plan["head"].shape[::-1])
    head.load_state_dict({"weight": torch.from_numpy(plan["head"]), "bias": 0 * head.bias})
    return head


def texts(path, name):
    """A function from rows to a batch, the rows from longest to shortest, and their labels."""
    from transformers import AutoTokenizer

    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    ids = tokenizer([row["text"] for row in rows], truncation=True, max_length=128)["input_ids"]
    labels = torch.tensor([row.get("label") == "rotten" for row in rows]).long()

    def batch(chosen):
        padded = tokenizer.pad({"input_ids": [ids[n] for n in chosen]}, return_tensors="pt")
        return dict(padded), labels[chosen]

    return batch, np.argsort([-len(x) for x in ids], kind="stable")


def text(folder, plan):
    from transformers import AutoModel

    model = nn.Sequential(
        AutoModel.from_pretrained(MINILM, add_pooling_layer=False), new_head(plan)
    )

    def scores(inputs, labels):
        mask = inputs["attention_mask"][..., None]
        return model[1]((model[0](**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)), labels

    return model, scores, *(texts(folder / f"{part}.csv", MINILM) for part in ("train", "test"))


def pictures(folder):
    from PIL import Image

    settings = json.loads((folder.parent / "config.json").read_text())["pretrained_cfg"]
    mean, std = (torch.tensor(settings[x])[:, None, None] for x in ("mean", "std"))
    whole = round(int(224 / settings["crop_pct"]) * IMAGE_SIZE / 224)
    kept = slice((whole - IMAGE_SIZE) // 2, (whole + IMAGE_SIZE) // 2)
    files, classes = sorted(folder.glob("*/*.png")), sorted(x.name for x in folder.iterdir())
    labels = torch.tensor([classes.index(file.parent.name) for file in files])

    def batch(chosen):
        resized = (Image.open(files[n]).convert("RGB").resize((whole, whole)) for n in chosen)
        pixels = torch.from_numpy(np.stack([np.asarray(x)[kept, kept] for x in resized]))
        return (pixels.permute(0, 3, 1, 2) / 255 - mean) / std, labels[chosen]

    return batch, np.arange(len(files))


def images(folder, plan):
    model = resnet18()
    model[-1] = new_head(plan)
    model = model.to(memory_format=torch.channels_last)
    return (
        model,
        lambda x, labels: (model(x), labels),
        *(pictures(folder / part) for part in ("train", "test")),
    )


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x) * (16 / RANK))


def lora(folder, plan):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).requires_grad_(False)
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Adapted(child))

    def scores(inputs, _):
        labels = inputs["input_ids"].where(inputs["attention_mask"] == 1, -100)
        following = functional.pad(labels[:, 1:], (0, 1), value=-100)
        return model(**inputs, use_cache=False).logits.flatten(0, 1), following.flatten()

    return model, scores, *(texts(folder / f"{part}.csv", SMOLLM2) for part in ("train", "test"))


@torch.no_grad()
def validate(scores, batch, order, size):
    loss = right = count = 0
    for at in range(0, len(order), size):
        logits, labels = scores(*batch(order[at : at + size]))
        loss += functional.cross_entropy(logits, labels, reduction="sum").item()
        right += (logits.argmax(1) == labels).sum().item()
        count += (labels >= 0).sum().item()
    return {"loss": loss / count, "accuracy": right / count}


def main(name, folder):
    torch.manual_seed(0)
    job, plan = JOBS[name], np.load(folder / "plan.npz")
    model, scores, (batch, _), held_out = globals()[name](folder, plan)
    trained = {key: x for key, x in model.eval().named_parameters() if x.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), job.rate, fused=True)
    steps = int(plan["orders"][:, 1].sum())
    rise = round(WARMUP * steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min(n / rise, (steps - n) / (steps - rise))
    )
    for order in plan["orders"]:
        for rows in np.split(order[0], order[1].nonzero()[0][1:]):
            optimizer.zero_grad()
            functional.cross_entropy(*scores(*batch(rows))).backward()
            optimizer.step()
            schedule.step()
        results = validate(scores, *held_out, job.batch_size)
    torch.save(trained, folder / "tuned.pt")
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

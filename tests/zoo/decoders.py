"""A language model as it is published for decoding: with a key-value cache in and out."""

import warnings

import torch
import transformers
from originals import FOLDER

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class WithCache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            NAME, dtype=torch.float32, attn_implementation="eager"
        )

    def forward(self, ids, mask, positions, *past):
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        result = self.model(ids, mask, positions, cache, use_cache=True)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def exported_with_cache(path=FOLDER / "smollm2-cache" / "model.onnx"):
    """The file's path. It is made once and kept."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    module = WithCache().eval()
    config = module.model.config
    parts = [f"{n}.{kind}" for n in range(config.num_hidden_layers) for kind in ("key", "value")]
    past, present = ([f"{stem}.{x}" for x in parts] for stem in ("past_key_values", "present"))
    tokens = {0: "batch_size", 1: "sequence_length"}
    axes = {"input_ids": tokens, "attention_mask": {0: "batch_size", 1: "total_length"}}
    axes |= {"position_ids": tokens} | {x: {0: "batch_size", 2: "past_length"} for x in past}
    results = {"logits": tokens} | {x: {0: "batch_size", 2: "total_length"} for x in present}
    ids, mask = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64)
    cache = [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim) for _ in parts]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            (ids, mask, ids + 4, *cache),
            path,
            input_names=list(axes),
            output_names=list(results),
            dynamic_axes=axes | results,
            opset_version=17,
            dynamo=False,
        )
    return path

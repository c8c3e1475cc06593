"""The published int8 all-MiniLM-L6-v2 file, unmodified."""

import numpy as np
import onnx
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from networks import judge
from support import normal

import onnxgrad as og

OUTPUT = "last_hidden_state"
EMBEDDED = "/embeddings/LayerNorm/Add_1_output_0"
#: "[CLS] this is an example sentence . [SEP]", and a shorter one with padding.
IDS = np.array(
    [[101, 2023, 2003, 2019, 2742, 6251, 1012, 102], [101, 2169, 6251, 2003, 4991, 102, 0, 0]]
)
FEEDS = {"input_ids": IDS, "attention_mask": IDS.clip(0, 1), "token_type_ids": IDS * 0}


@pytest.fixture(scope="module")
def int8_path():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


def test_outputs_are_close_to_onnxruntimes(int8_path):
    """Not equal: a last-bit difference flips a rounding, and later layers amplify that."""
    model = og.load(int8_path)
    for feeds in (FEEDS, {name: x[:1, :5] for name, x in FEEDS.items()}):
        assert cosine(model.run(feeds)[OUTPUT], judge(int8_path, feeds)[OUTPUT]) > 0.995


def test_gradients_point_the_way_of_the_float_models(int8_path, minilm_path):
    cotangents = {OUTPUT: normal(*IDS.shape, 384) * FEEDS["attention_mask"][..., None]}
    quantised, real = (
        og.load(path).vjp(FEEDS, cotangents, [EMBEDDED])[EMBEDDED]
        for path in (int8_path, minilm_path)
    )
    assert cosine(quantised, real) > 0.9


def test_gradients_are_pytorchs_through_the_dequantised_weights(int8_path):
    """Each of PyTorch's layers is made to give the quantised layer's result, straight through."""
    original = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    graph, model, dy = onnx.load(int8_path).graph, og.load(int8_path), normal(*IDS.shape, 384)
    stored = {x.name: onnx.numpy_helper.to_array(x).astype(float) for x in graph.initializer}
    weights = {
        node.name.removesuffix("/MatMul_quant"): node.input[1].removesuffix("quantized")
        for node in graph.node
        if node.op_type == "MatMulInteger"
    }
    values = model.run(FEEDS, [EMBEDDED, *(f"{path}/Add_output_0" for path in weights)])
    original.double().eval()
    for path, name in weights.items():
        layer = original.get_submodule(path[1:].replace("/", "."))
        steps = stored[name + "quantized"] - stored[name + "zero_point"]
        layer.weight.data = torch.tensor((steps * stored[name + "scale"]).T)
        result = torch.tensor(values[f"{path}/Add_output_0"])
        layer.register_forward_hook(lambda _, x, y, result=result: y + (result - y).detach())
    embedded = torch.tensor(values[EMBEDDED], dtype=torch.float64, requires_grad=True)
    original.embeddings.register_forward_hook(lambda *_: embedded)
    y = original(**{name: torch.tensor(x) for name, x in FEEDS.items()}).last_hidden_state
    y.backward(torch.tensor(dy).double())
    expected, actual = embedded.grad.numpy(), model.vjp(FEEDS, {OUTPUT: dy}, [EMBEDDED])[EMBEDDED]
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)

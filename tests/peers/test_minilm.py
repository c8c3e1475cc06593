"""The published all-MiniLM-L6-v2 file, unmodified."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from networks import judge, weights_of
from support import assert_close, normal

import onnxgrad as og

OUTPUT = "last_hidden_state"


def tokens(size, length):
    rng = np.random.default_rng([size, length])
    lengths = np.r_[length, rng.integers(1, length + 1, size - 1)]
    return {
        "input_ids": rng.integers(0, 30522, (size, length)),
        "attention_mask": (np.arange(length) < lengths[:, None]).astype(np.int64),
        "token_type_ids": rng.integers(0, 2, (size, length)),
    }


@pytest.fixture
def model(minilm_path):
    return og.load(minilm_path)


def test_outputs_match_onnxruntime(model, minilm_path):
    for size in [(1, 1), (1, 16), (2, 7), (3, 33), (8, 8), (5, 130), (1, 512)]:
        expected = judge(minilm_path, tokens(*size))[OUTPUT]
        assert abs(model.run(tokens(*size))[OUTPUT] - expected).max() < 1e-4


def test_all_101_gradients_match_pytorch_in_float64(model):
    original = transformers.AutoModel.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False
    )
    # The file names its matrices "onnx::MatMul_787" and so on, and stores them transposed.
    names = {weight.tobytes(): name for name, weight in weights_of(model).items()}
    places = {}
    for parameter in original.parameters():
        weight = parameter.detach().numpy()
        turned = weight.tobytes() not in names
        places[names[(weight.T if turned else weight).tobytes()]] = parameter, turned
    feeds, dy = tokens(2, 11), normal(2, 11, 384)
    result = original.double().eval()(**{name: torch.from_numpy(x) for name, x in feeds.items()})
    result.last_hidden_state.backward(torch.from_numpy(dy).double())
    gradients = model.vjp(feeds, {OUTPUT: dy})
    assert len(gradients) == len(places) == 101
    for name, (parameter, turned) in places.items():
        expected = parameter.grad.numpy().T if turned else parameter.grad.numpy()
        # A key's bias has no effect, so its gradient is rounding error around zero.
        scale = 1 if name.endswith("key.bias") else np.linalg.norm(expected)
        assert np.linalg.norm(gradients[name] - expected) < 1e-4 * scale, name


def test_a_python_loss_trains_it_and_onnxruntime_runs_the_result(model, tmp_path):
    def loss(t):
        return og.cross_entropy(t[OUTPUT].mean(1)[:, :4] * 4, t["label"])

    trainer, before = og.Trainer(model, loss, og.optim.AdamW(1e-4)), weights_of(model)
    losses = [trainer.step(tokens(8, 12) | {"label": np.arange(8) % 4}) for _ in range(8)]
    assert losses[-1] < losses[0] / 3
    assert all((x != before[name]).any() for name, x in weights_of(model).items())
    model.save(tmp_path / "tuned.onnx")
    assert_close(judge(tmp_path / "tuned.onnx", tokens(3, 20)), model.run(tokens(3, 20)), 1e-4)


def test_the_example(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "text_classifier.py"
    output = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    before, after = map(float, re.findall(r"accuracy ([\d.]+)%", output))
    assert after > before
    assert judge(tmp_path / "tuned.onnx", tokens(2, 5))["logits"].shape == (2, 2)

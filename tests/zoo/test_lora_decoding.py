"""LoRA on SmolLM2-135M, in a file with key-value cache inputs."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from decoders import NAME, exported_with_cache
from huggingface_hub import hf_hub_download
from networks import session_of
from support import assert_close
from tokenizers import Tokenizer

import onnxgrad as og

EXAMPLE = Path(__file__).parents[2] / "examples" / "lora_language_model.py"


def decoded_with_cache(path, ids, steps):
    """Greedily, in onnxruntime. Gives all tokens, and the scores of each step."""
    session, ids, scores = session_of(path), list(ids), []
    past = {
        x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), "f4") for x in session.get_inputs()[3:]
    }
    seen = 0
    for _ in range(steps):
        feeds = {
            "input_ids": np.array([ids[seen:]]),
            "attention_mask": np.ones((1, len(ids)), np.int64),
            "position_ids": np.arange(seen, len(ids))[None],
        }
        logits, *present = session.run(None, feeds | past)
        past, seen = dict(zip(past, present, strict=True)), len(ids)
        scores.append(logits[0, -1])
        ids.append(int(scores[-1].argmax()))
    return ids, np.array(scores)


def test_the_loss_falls_and_the_saved_file_decodes_with_its_cache(tmp_path):
    source = exported_with_cache()
    tokenizer = Tokenizer.from_file(
        shutil.copy(hf_hub_download(NAME, "tokenizer.json"), source.parent)
    )
    output = subprocess.check_output([sys.executable, EXAMPLE, source], cwd=tmp_path, text=True)
    before, after = map(float, re.findall(r"held-out loss ([\d.]+)", output))
    assert after < before - 0.3

    onnx.checker.check_model(tuned := tmp_path / "tuned.onnx")
    assert onnx.load(tuned).graph.node == onnx.load(source).graph.node
    ids, scores = decoded_with_cache(tuned, tokenizer.encode("The").ids, 10)
    assert repr(tokenizer.decode(ids)) in output.splitlines()[1]  # As the unmerged model went on.
    padded = {"input_ids": [[0, 0, *ids[:-1]]], "attention_mask": [[0, 0, *[1] * 10]]}
    assert_close(og.load(tuned).run(padded, ["logits"])["logits"][0, 2:], scores, 1e-3)

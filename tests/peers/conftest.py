"""Comparisons with PyTorch, some on downloaded models. `make peers` runs them."""

import warnings

import pytest
from huggingface_hub import hf_hub_download

warnings.filterwarnings("ignore", module="torch")


@pytest.fixture(scope="session")
def minilm_path():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

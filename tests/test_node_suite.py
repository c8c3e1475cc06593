"""ONNX's own node tests, through the public backend."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from onnxgrad import backend
from onnxgrad.transforms import tree

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    NODE_TESTS = load_model_tests(kind="node")

#: A pattern of names, and why those tests cannot pass.
EXCEPTIONS = {
    r"test_training_dropout(_default)?(_mask)?": "expects NumPy's random stream",
    r"test_bernoulli(_double|_seed)?(_expanded)?": "expects NumPy's random stream",
    r"test_logsoftmax_small_log_probability_float\d+_axis_-?\d_expanded(_ver18)?": (
        "its graph computes log(sum(exp(x))), which rounds the expected digits away"
    ),
    r"test_dft_inverse(_opset19)?": "expects NumPy's rounding error of 2e-7 where the result is 0",
    "test_attention_4d_causal_fp16_expanded": "2 of 192 float16 values round 2 units apart",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts what ceil_mode adds as padding, which onnxruntime does not either"
    ),
}


def reason_for(test):
    return next(
        (why for pattern, why in EXCEPTIONS.items() if re.fullmatch(pattern, test.name)), None
    )


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


@pytest.mark.parametrize("test", NODE_TESTS, ids=lambda test: test.name)
def test_node(test, request):
    if reason := reason_for(test):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    prepared = backend.prepare(test.model)
    for inputs, outputs in test.data_sets:
        # Flattened, since ONNX's comparison cannot take a scalar inside a sequence.
        expected, form = tree.flatten(list(outputs))
        results, found = tree.flatten(list(prepared.run(inputs)))
        assert found == form
        Runner.assert_similar_outputs(list(map(as_array, expected)), results, test.rtol, test.atol)


def test_at_least_98_percent_run_and_pass():
    assert len(NODE_TESTS) >= 2000
    assert sum(reason_for(test) is None for test in NODE_TESTS) >= 0.98 * len(NODE_TESTS)

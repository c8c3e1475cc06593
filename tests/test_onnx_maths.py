"""What one row of the table cannot show: bad input, extremes, and sizes that change."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from onnx_cases import Case, Fed, floats, ints
from support import TARGETS, assert_close, compiled, normal

import onnxgrad as og
from onnxgrad.dtypes import INTEGERS
from onnxgrad.onnx_io import registry
from onnxgrad.ops import shifts

BAD = [
    (Case("SoftmaxCrossEntropyLoss", [(2, 3), Fed(ints(0, 3))]), "label 3 is out of range"),
    (Case("NegativeLogLikelihoodLoss", [(2, 3), Fed(ints(-1, 0))]), "label -1 is out of range"),
    (Case("NegativeLogLikelihoodLoss", [(2, 3), Fed(ints(0))]), "labels need"),
    (Case("ScatterElements", [(3,), Fed(ints(3)), (1,)]), "index 3 is out of range"),
    (Case("ScatterND", [(3, 2), Fed(ints([0, -3])), (1,)]), "index -3 is out of range"),
    (Case("ScatterND", [(3, 2), Fed(ints([0])), (1, 3)]), "do not fit"),
    (Case("ScatterND", [(3,), ints([0]), (1,)], {"reduction": "xor"}), "'xor' is not among"),
    (Case("TensorScatter", [(1, 4, 2), (1, 2, 2), Fed(ints(3))], opset=24), "position 4"),
    (Case("ReverseSequence", [(3, 2), Fed(ints(1, 4))]), "length 4 is out of range"),
    (Case("Compress", [(2,), Fed(np.array([False, False, True]))]), "index 2 is out of range"),
    (Case("TopK", [(3,), ints(4)], outputs=2), "does not have 4 elements"),
    (Case("Det", [(2, 3)]), "square"),
    (Case("DFT", [(1, 4, 3)]), "1 or 2 parts"),
    (Case("LpNormalization", [(3,)], {"p": 3}), "1 or 2"),
    (Case("Einsum", [(2, 3)], {"equation": "ii"}), "no diagonal"),
    (Case("Einsum", [(2, 3)], {"equation": "i"}), "does not fit"),
    (Case("Einsum", [(2, 3)], {"equation": "ij->k"}), "one of its own"),
    (Case("Einsum", [(2, 3), (4,)], {"equation": "ij,j"}), "do not broadcast"),
]


def run(case):
    proto, feeds = case.build()
    return og.load(proto).run(feeds)["y0"]


@pytest.mark.parametrize(("case", "message"), BAD, ids=[case.op for case, _ in BAD])
def test_bad_input_is_named(case, message):
    with pytest.raises(og.Error, match=message):
        run(case)


@pytest.mark.parametrize("dtype", sorted(INTEGERS, key=str), ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_shifts_by_any_count(dtype, target):
    x, count = (a.astype(dtype) for a in np.meshgrid([-77, -1, 0, 1, 100], np.arange(-2, 67)))
    for ours, numpys in ((shifts.shift_left, np.left_shift), (shifts.shift_right, np.right_shift)):
        assert_close(compiled(ours, x, count, target=target), numpys(x, count))


def test_a_long_sum_does_not_stall():
    totals = run(Case("CumSum", [Fed(np.full(1_000_000, 0.1, "f4")), np.int64(0)]))
    assert_close(totals, np.arange(1, 1_000_001) / 10, 3e-6)


def test_top_k_takes_nan_for_the_greatest():
    x = Fed(floats(-0.0, -np.nan, np.inf, -1, 0, -np.inf, -2))
    for largest, order in ((1, [1, 2, 0, 4, 3, 6]), (0, [5, 6, 3, 0, 4, 2])):
        proto, feeds = Case("TopK", [x, ints(6)], {"largest": largest}, outputs=2).build()
        assert og.load(proto).run(feeds)["y1"].tolist() == order


def test_norms_neither_overflow_nor_vanish():
    rows = Fed(floats([3e30, 4e30], [3e-30, 4e-30], [0, 0]))
    assert_close(run(Case("LpNormalization", [rows])), floats([0.6, 0.8], [0.6, 0.8], [0, 0]))


@pytest.mark.parametrize(
    ("case", "reference"),
    [
        (Case("CumSum", [(2, 70), np.int64(1)]), lambda x: x.cumsum(1)),
        (Case("TopK", [(2, 70), ints(3)]), lambda x: -np.sort(-x)[:, :3]),
        (Case("Einsum", [(2, 70)], {"equation": "ij->j"}), lambda x: x.sum(0)),
    ],
    ids=["CumSum", "TopK", "Einsum"],
)
def test_a_new_length_needs_no_new_trace(case, reference, monkeypatch):
    versions, traces = registry.REGISTRY["", case.op], []
    definition = registry.find("", case.op, case.opset)

    @functools.wraps(definition.function)
    def counted(*args, **kwargs):
        traces.append(args)
        return definition.function(*args, **kwargs)

    monkeypatch.setitem(versions, definition.since, replace(definition, function=counted))
    model = og.load(case.build()[0])
    for length in (300, 320, 257, 1000):
        x = normal(2, length)
        assert_close(model.run({"x0": x})["y0"], reference(x), 2e-5)
    assert len(traces) == 1

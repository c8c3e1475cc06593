"""What the attention ops share: one recognisable core, and refusal of what they cannot do."""

from dataclasses import replace

import numpy as np
import pytest
from networks import judge
from onnx_cases import Case, ints
from onnx_cases.attention import EXPERTS, HEADS, KEEP, PACKED, PAST, K, Q, V, linear
from onnx_cases.microsoft_transformers import PROJECTED, PROMPT, TOKEN, case, grouped, int32
from support import after_pass, assert_close, normal, op_names

import onnxgrad as og
from onnxgrad.ops.heads import attend


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(
    "masks", [[], [KEEP.array], [KEEP.array, normal(3, 5)]], ids=["none", "boolean", "both"]
)
def test_the_core_is_recognised(groups, masks):
    arrays = normal(*Q), normal(2, groups, 5, 8), normal(2, groups, 5, 7), *masks
    names = op_names(after_pass("recognise", lambda *xs: attend(*xs).y, *arrays))
    assert "Attention" in names
    assert "Dot" not in names


def test_a_query_that_sees_no_key_gives_zeros_and_passes_no_gradient():
    proto, feeds = Case("Attention", [Q, K, V, KEEP], opset=23).build()
    model = og.load(proto)
    gradients = model.vjp(feeds, {"y0": normal(2, 4, 3, 7)}, ["x0", "x1", "x2"])
    assert not model.run(feeds)["y0"][:, :, 1].any()
    assert not gradients["x0"][:, :, 1].any()
    assert all(np.isfinite(x).all() for x in gradients.values())


def test_a_stored_bias_is_a_weight_and_a_stored_mask_is_not():
    def weights(mask):
        return list(og.load(Case("Attention", [Q, K, V, mask], opset=23).build()[0]).parameters)

    assert weights(normal(3, 5)) == ["x3"]
    assert weights(np.where(KEEP.array, 0, -np.inf).astype("f4")) == []


def test_a_padded_prompt_matches_the_short_one():
    proto, feeds = grouped([*PROMPT, None, None], [2, 1], 3).build()
    short = {name: x[1:, :2] for name, x in feeds.items() if x.ndim == 3} | {"x5": feeds["x5"][1:]}
    alone = og.load(grouped([*PROMPT, None, None], [1], 2).build()[0]).run(short)
    assert_close(og.load(proto).run(feeds)["y0"][1:, :2], alone["y0"])


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (Case("Attention", PACKED, opset=23), "unstated number of heads"),
        (Case("Attention", [(2, 3, 3, 8), K, V], opset=23), "cannot share"),
        (Case("Attention", [Q, K, V, None, PAST[0]], opset=23), "go together"),
        (Case("Attention", [Q, K, V], {"qk_matmul_output_mode": 4}, 23), "from 0 to 3"),
        (Case("RotaryEmbedding", [Q, (2, 3, 3), (2, 3, 3)], opset=23), "cannot rotate"),
        (linear("gated"), "needs decay"),
        (Case("SwiGLU", [(3, 4), (4,)], opset=28), "differ in shape"),
        (Case("GroupedMatMul", [(3, 5), (3, 5, 6), EXPERTS], opset=29), "out of range"),
        (
            Case(
                "GroupedMatMul",
                [(3, 5), (4, 5, 6), replace(EXPERTS, array=-EXPERTS.array)],
                opset=29,
            ),
            "negative",
        ),
        (case("Attention", PROJECTED, num_heads=2, do_rotary=1), "do_rotary"),
        (grouped([*PROMPT, None, None], [2, 3], 3), "outside a total length of 3"),
        (grouped([*TOKEN, None, None], [2, 2], 3), "2 earlier keys"),
        (grouped([*PROMPT, None, None], [2, 2], 3, kv_cache_bit_width=4), "kv_cache_bit_width"),
    ],
    ids=lambda x: x if isinstance(x, str) else x.op,
)
def test_bad_nodes_are_refused(bad, complaint):
    proto, feeds = bad.build()
    with pytest.raises(og.Error, match=complaint):
        og.load(proto).run(feeds)


def causal_attention(batch, length):
    inputs = [
        (batch, length, 32),
        *[(batch, length, 16)] * 2,
        None,
        *[(batch, 2, length + 10, 8)] * 2,
    ]
    return Case("Attention", inputs, HEADS | {"is_causal": 1}, 23, outputs=3)


def padded_attention(batch, length):
    inputs = [(batch, length, 19), *PROJECTED[1:], int32(*[length - 1] * batch)]
    return case("Attention", inputs, num_heads=2, scale=0.05)


def rotation(batch, length):
    return case("RotaryEmbedding", [(batch, length, 32), ints(1), (20, 8), (20, 8)])


def recurrence(batch, length):
    inputs = [(length, batch, 6), (1, 20, 6), (1, 20, 5), None, int32(*[length - 1] * batch)]
    return Case("LSTM", inputs, {"hidden_size": 5, "direction": "reverse"})


@pytest.mark.parametrize("make", [causal_attention, padded_attention, rotation, recurrence])
def test_new_batch_sizes_and_lengths_need_no_new_trace(make, monkeypatch):
    proto, _ = make(3, 7).build()
    model, traces = og.load(proto), []
    real = model._execute
    monkeypatch.setattr(model, "_execute", lambda *given: traces.append(given) or real(*given))
    for batch, length in [(3, 7), (4, 9), (11, 13)]:
        feeds = make(batch, length).build()[1]
        assert_close(model.run(feeds), judge(proto, feeds), 2e-5)
    assert len(traces) == 1

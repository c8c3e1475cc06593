"""The standard's attention ops, rotary embedding and the feed-forward ops."""

import numpy as np
from onnx import parser

from onnx_cases import Case, Fed, ints, uniform

Q, K, V = (2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 7)
PAST = [(2, 2, 6, 8), (2, 2, 6, 7)]
PACKED, HEADS = [(2, 3, 32), (2, 5, 16), (2, 5, 14)], {"q_num_heads": 4, "kv_num_heads": 2}
KEEP = Fed(np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], bool))
POSITIONS = Fed(ints([0, 5, 2], [8, 8, 1]))
EXPERTS = Fed(ints([0, 3], [2, 2], [1, 0]))
SQUASH = parser.parse_graph("squash (x) => (y) { y = Tanh(x) }")
SQUARE = parser.parse_graph("square (x) => (y) { y = Mul(x, x) }")


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def squashed_attention(q, k, v):
    k, v = k.repeat(2, 1), v.repeat(2, 1)
    return [softmax(np.tanh(q @ k.swapaxes(2, 3) * 0.5)) ** 2 @ v]


def linear(rule, *rest, heads=HEADS, value=14, opset=27, outputs=2):
    inputs = [(2, 3, 4 * heads["q_num_heads"]), (2, 3, 8), (2, 3, value), *rest]
    return Case(
        "LinearAttention", inputs, heads | {"update_rule": rule}, opset, outputs, judge="reference"
    )


CASES = [
    Case("Attention", [Q, K, V], opset=23),
    Case("Attention", [Q, K, V, KEEP], {"scale": 0.3}, 23),
    Case("Attention", [*PACKED, (2, 1, 3, 5)], HEADS | {"is_causal": 1}, 23),
    *[
        Case(
            "Attention",
            [Q, K, V, (4, 3, 11), *PAST],
            {"softcap": 1.5, "qk_matmul_output_mode": mode},
            23,
            outputs=4,
        )
        for mode in range(4)
    ],
    Case("Attention", [Q, K, V, None, None, None, Fed(ints(4, 3))], {"is_causal": 1}, 24),
    Case("Attention", [Q, K, V, (3, 4)], {"softmax_precision": 11}, 24, judge="reference"),
    Case(
        "Attention",
        [Q, K, V, None, *PAST],
        {"left_window_size": 2, "right_window_size": 1},
        25,
        outputs=3,
        judge="reference",
    ),
    Case("FlexAttention", [Q, K, V], opset=1, domain="ai.onnx.preview", judge="reference"),
    Case(
        "FlexAttention",
        [Q, K, V],
        {"scale": 0.5, "score_mod": SQUASH, "prob_mod": SQUARE},
        1,
        domain="ai.onnx.preview",
        judge=squashed_attention,
    ),
    Case("RotaryEmbedding", [Q, (9, 4), (9, 4), POSITIONS], opset=23),
    Case(
        "RotaryEmbedding",
        [(2, 3, 32), (2, 3, 3), (2, 3, 3)],
        {"interleaved": 1, "num_heads": 4, "rotary_embedding_dim": 6},
        23,
    ),
    linear("linear"),
    linear("gated", (2, 2, 4, 7), uniform(-1, 0, 2, 3, 8)),
    linear("delta", None, None, uniform(0, 1, 2, 3, 1)),
    linear(
        "gated_delta",
        *[(2, 6, 4, 5), uniform(-1, 0, 2, 3, 6), uniform(0, 1, 2, 3, 6)],
        heads={"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 6},
        value=30,
        opset=29,
        outputs=3,
    ),
    *[
        Case("GeGLU", [(3, 19)] * 2, {"approximate": form}, 29, judge="reference")
        for form in ("none", "tanh")
    ],
    Case("SwiGLU", [(3, 19)] * 2, {"alpha": 1.5}, 28, judge="reference"),
    Case("GroupedMatMul", [(3, 5), (4, 5, 6), EXPERTS], opset=29, judge="reference"),
    Case(
        "GroupedMatMul", [(3, 5), (4, 6, 5), EXPERTS, (4, 6)], {"transB": 1}, 29, judge="reference"
    ),
]

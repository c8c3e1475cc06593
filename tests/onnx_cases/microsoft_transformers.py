"""The ops that onnxruntime's transformer optimiser writes."""

from dataclasses import replace

import numpy as np
from networks import judge
from onnx import TensorProto

from onnx_cases import Case, Fed, ints


def case(op, inputs, outputs=1, judge="onnxruntime", **attributes):
    return Case(op, inputs, attributes, 1, outputs, "com.microsoft", judge)


def declared(untyped):
    """For ops whose types onnxruntime cannot infer: it judges a copy in which they are stated."""

    def run(*_):
        model, feeds = untyped.build()
        for port in model.graph.input:
            for dim, extent in zip(
                port.type.tensor_type.shape.dim, feeds[port.name].shape, strict=True
            ):
                dim.dim_value = extent
        model.graph.output[-1].type.tensor_type.elem_type = TensorProto.FLOAT
        return list(judge(model, feeds).values())

    return replace(untyped, judge=run)


def int32(*values):
    return Fed(np.array(values, np.int32))


def grouped(inputs, last_keys, total, *rest, **attributes):
    lengths = [int32(*last_keys), np.int32(total)]
    attributes |= {"num_heads": 4, "kv_num_heads": 2}
    return case("GroupQueryAttention", [*inputs, *lengths, *rest], 3, **attributes)


def packed_attention(*packed):
    q, k, v = (
        x for part in packed for x in (np.moveaxis(part, 3, 0) if part.ndim == 5 else [part])
    )
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q.reshape(2, 3, 2, 4), k) / 2)
    weights /= weights.sum(-1, keepdims=True)
    return [np.einsum("bhqk,bkhd->bqhd", weights, v).reshape(2, 3, 8)]


X, ROW = (2, 3, 19), (19,)
IDS, FLAGS = int32([4, 0, 4], [1, 2, 6]), int32([1, 1, 0], [1, 0, 0])
TABLES = [(7, 19), (5, 19)]
PROJECTED = [X, (19, 24), (24,)]
QKV, PAST = [(2, 3, 8), (2, 5, 8), (2, 5, 12)], [(2, 2, 4, 4)] * 2
PROMPT, TOKEN = [(2, 3, 64), (2, 3, 32), (2, 3, 32)], [(2, 1, 64), (2, 1, 32), (2, 1, 32)]
CACHE, ANGLES = [(2, 2, 6, 16)] * 2, [(9, 8)] * 2

CASES = [
    case("Gelu", [X]),
    case("BiasGelu", [X, ROW]),
    case("FastGelu", [X]),
    case("FastGelu", [X, ROW]),
    case("QuickGelu", [X]),
    case("QuickGelu", [X], alpha=0.5),
    Case("SimplifiedLayerNormalization", [X, (3, 19)], {"axis": 1}, 17, outputs=2),
    case("SkipLayerNormalization", [X, (3, 19), ROW]),
    case("SkipLayerNormalization", [X, X, ROW, ROW, ROW], 4, epsilon=0.1),
    case("SkipSimplifiedLayerNormalization", [X, X, ROW, ROW], 4, epsilon=0.1),
    declared(case("EmbedLayerNormalization", [IDS, FLAGS, *TABLES, (2, 19), ROW, ROW, FLAGS], 3)),
    declared(
        case(
            "EmbedLayerNormalization",
            [IDS, None, *TABLES, None, ROW, ROW, None, int32([4, 0, 1])],
            3,
        )
    ),
    case("FusedMatMul", [(2, 5, 3), (4, 5)], transA=1, transB=1, alpha=0.5),
    case("FusedMatMul", [(3, 2, 6, 5), (4, 2, 6, 5)], transBatchA=1, transBatchB=1, transB=1),
    case("RotaryEmbedding", [PROMPT[0], Fed(ints(4)), *ANGLES]),
    case(
        "RotaryEmbedding",
        [(2, 2, 3, 20), Fed(ints([0, 5, 2], [8, 8, 1])), *ANGLES],
        interleaved=1,
        num_heads=2,
        rotary_embedding_dim=16,
    ),
    *[
        case("Attention", [*PROJECTED, mask], num_heads=2, scale=0.05)
        for mask in (
            FLAGS,
            int32(2, 3),
            int32(3, 2, 1, 0),
            Fed(np.tri(3, dtype="i4")[None][[0, 0]]),
        )
    ],
    case(
        "Attention", [*PROJECTED, None, (2, *PAST[0])], 2, num_heads=2, unidirectional=1, scale=0.05
    ),
    case(
        "Attention",
        [*PROJECTED, FLAGS, None, (1, 2, 3, 3)],
        num_heads=2,
        qkv_hidden_sizes=[6, 6, 12],
        mask_filter_value=-2.0,
        scale=0.05,
    ),
    case("MultiHeadAttention", [*QKV, (28,), int32(5, 2), (2, 1, 3, 5)], num_heads=2),
    case("MultiHeadAttention", [QKV[0], *PAST, (24,)], num_heads=2),
    case(
        "MultiHeadAttention",
        [*QKV[:1] * 3, None, None, None, *PAST],
        3,
        num_heads=2,
        unidirectional=1,
    ),
    declared(
        case("MultiHeadAttention", [*QKV[:1] * 3, None, None, (1, 2, 3, 7), *PAST], 4, num_heads=2)
    ),
    case("MultiHeadAttention", [(2, 3, 2, 3, 4)], judge=packed_attention, num_heads=2),
    case("MultiHeadAttention", [QKV[0], (2, 5, 2, 2, 4)], judge=packed_attention, num_heads=2),
    grouped([*PROMPT, None, None], [2, 2], 3, softcap=1.5, local_window_size=2),
    grouped([*PROMPT, None, None], [2, 2], 3, causal=0, smooth_softmax=1),
    grouped([(2, 3, 128), None, None, *CACHE], [2, 2], 3, *ANGLES, do_rotary=1),
    grouped([*TOKEN, *CACHE], [6, 3], 7, *ANGLES, do_rotary=1, rotary_interleaved=1),
    grouped([*TOKEN, *CACHE], [4, 2], 5, *ANGLES, Fed(ints([7], [1])), do_rotary=1),
    grouped([*TOKEN, *CACHE], [6, 6], 7, None, None, None, (2, 1, 1, 7), (4,), scale=0.2),
    grouped([*PROMPT, *CACHE], [5, 3], 6, *[None] * 9, int32(3, 3)),
]

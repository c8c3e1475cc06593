"""Adapters: on every kind of layer, in the live model and in the saved file."""

import numpy as np
import onnx
import pytest
from networks import checked, cnn, decoder, judge, mlp, mlp_batch, onnx_model, weights_of
from support import assert_close, assert_same_bits, normal

import onnxgrad as og

RNG = np.random.default_rng(0)
X = {"x": normal(5, 32)}
IDS = {"x": np.array([[1, 5, 1], [0, 31, 7]])}
W, CODES = normal(32, 6), RNG.integers(-60, 60, (32, 6)).astype(np.int8)
MICROSOFT = ', "com.microsoft": 1'


def graph(nodes, opset=17, x="float[n, 32]", y="float[n, 6]", domains="", **weights):
    return onnx_model(f"g ({x} x) => ({y} y) {{ {nodes} }}", opset, domains, **weights)


FLOAT = {
    **{f"MatMul {n}": (graph("y = MatMul(x, w)", n, w=W), X) for n in (7, 11, 21)},
    "Gemm": (
        graph(
            "t = Transpose(x) y = Gemm<transA = 1, transB = 1, alpha = 0.5>(t, w, b)",
            9,
            w=W.T.copy(),
            b=normal(6),
        ),
        X,
    ),
    "turned": (graph("t = Transpose(w) y = MatMul(x, t)", w=W.T.copy()), X),
    "look-up": (graph("y = Gather(w, x)", x="int64[n, m]", y="float[n, m, 6]", w=W), IDS),
    "Conv": (
        graph(
            "y = Conv<strides = [2, 1], pads = [1, 0, 1, 2], dilations = [1, 2]>(x, w)",
            11,
            "float[n, 3, 8, 9]",
            "float[n, 5, 4, 9]",
            w=normal(5, 3, 3, 2),
        ),
        {"x": normal(2, 3, 8, 9)},
    ),
    "Einsum": (graph('y = Einsum<equation = "ij,jk->ik">(x, w)', w=W), X),
    "branches": (
        graph(
            """s = ReduceSum<keepdims = 0>(x) c = Greater(s, s) y = If(c) <
                then_branch = a () => (float[n, 6] p) { p = MatMul(x, w) },
                else_branch = b () => (float[n, 6] q) { r = Relu(x) q = MatMul(r, w) }>""",
            w=W,
        ),
        X,
    ),
}
QUANTISED = {
    "QDQ": graph("d = DequantizeLinear(w, s) y = MatMul(x, d)", 13, w=CODES, s=np.float32(0.02)),
    "MatMulInteger": graph(
        """q, a, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z) f = Cast<to = 1>(i)
           both = Mul(a, s) y = Mul(f, both)""",
        11,
        w=CODES,
        s=np.float32(0.02),
    ),
    "DynamicQuantizeMatMul": graph(
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, s)",
        domains=MICROSOFT,
        w=CODES,
        s=np.float32(0.02),
    ),
    "MatMulNBits": graph(
        "y = com.microsoft.MatMulNBits<K = 32, N = 6, bits = 4, block_size = 16>(x, w, s)",
        domains=MICROSOFT,
        w=RNG.integers(0, 256, (6, 2, 8)).astype(np.uint8),
        s=abs(normal(12)) / 8,
    ),
}


def scramble(model):
    for seed, name in enumerate(model.added):
        model.parameters[name].assign(normal(*model.parameters[name].shape, seed=seed) / 3)


def adapted(proto, feeds, patterns="w"):
    model = og.load(proto)
    before = model.run(feeds)
    model.add_lora(patterns, rank=3, alpha=6)
    assert_close(model.run(feeds), before)
    scramble(model)
    assert abs(next(iter(model.run(feeds).values())) - next(iter(before.values()))).max() > 0.1
    return model


@pytest.mark.parametrize("name", FLOAT)
def test_a_float_base_takes_in_its_adapter(name, tmp_path):
    proto, feeds = FLOAT[name]
    model = adapted(proto, feeds)
    saved = checked(model, tmp_path)
    assert saved.graph.node == proto.graph.node
    assert [x.name for x in saved.graph.initializer] == [x.name for x in proto.graph.initializer]
    assert_close(judge(saved, feeds), model.run(feeds))


@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_base_keeps_its_codes_and_a_branch(name, tmp_path):
    proto = QUANTISED[name]
    model = adapted(proto, X)
    down, up = (model.parameters[x].numpy() for x in model.added)
    saved = checked(model, tmp_path)
    expected = judge(proto, X)["y"] + 2 * X["x"] @ down @ up
    assert_close([judge(saved, X)["y"], model.run(X)["y"]], [expected] * 2, 1e-4)
    assert all(x in saved.graph.initializer for x in proto.graph.initializer)
    assert abs(model.vjp(X, {"y": normal(5, 6)})[model.added[0]]).min() > 0


@pytest.mark.parametrize(
    "op, codes, shape, bias",
    [
        ("QLinearMatMul", CODES, (5, 32), ""),
        ("QLinearConv", CODES.T.reshape(6, 8, 2, 2), (2, 8, 3, 4), ", b"),
    ],
)
def test_a_layer_on_codes_is_adapted_before_it_rounds(op, codes, shape, bias, tmp_path):
    axes = ", ".join("?" * len(shape))
    proto = graph(
        f"""q = QuantizeLinear(x, s, z) p = {op}(q, s, z, w, scales, zeros, step, z{bias})
            y = DequantizeLinear(p, step, z)""",
        x=f"float[{axes}]",
        y=f"float[{axes}]",
        s=np.float32(0.03),
        z=np.uint8(128),
        step=np.float32(0.25),
        w=codes,
        scales=abs(normal(6)) / 50,
        zeros=np.zeros(6, np.int8),
        b=np.arange(6, dtype="i4") * 999,
    )
    model = adapted(proto, feeds := {"x": normal(*shape)})
    assert_close(judge(checked(model, tmp_path), feeds), model.run(feeds))


def test_half_precision_stays_half_precision(tmp_path):
    proto = graph("y = MatMul(x, w)", x="float16[n, 32]", y="float16[n, 6]", w=W.astype("float16"))
    feeds = {"x": X["x"].astype("float16")}
    model = adapted(proto, feeds)
    assert_close(judge(checked(model, tmp_path), feeds), model.run(feeds), 1e-2)


@pytest.mark.parametrize("pattern, changed", [("table", "logits"), ("words", "words")])
def test_only_the_adapted_use_of_a_shared_weight_changes(pattern, changed, tmp_path):
    feeds = {"input_ids": IDS["x"] % 23, "attention_mask": np.ones((2, 3), np.int64)}
    model = adapted(decoder(), feeds, pattern)
    checked(model, tmp_path)
    again = og.load(tmp_path / "saved.onnx")
    assert_close(again.run(feeds), model.run(feeds), 1e-4)
    assert_same_bits(
        again.parameters["table"].numpy(), og.load(decoder()).parameters["table"].numpy()
    )
    words = [x.run(feeds, ["words"])["words"] for x in (again, og.load(decoder()))]
    assert np.array_equal(*words) == (changed != "words")


def test_each_use_of_a_weight_has_its_own_adapter(tmp_path):
    proto = graph("h = MatMul(x, w) y = MatMul(h, w)", y="float[n, 32]", w=normal(32, 32) / 6)
    model = adapted(proto, X)
    assert len(model.added) == 4
    assert_close(judge(checked(model, tmp_path), X), model.run(X), 1e-4)


@pytest.mark.parametrize(
    "proto, stems",
    [(decoder(), "q_weight k_weight v_weight"), (mlp(), "w1"), (cnn(0), "filters filters2")],
)
def test_by_default_every_layer_but_the_classifier_is_adapted(proto, stems):
    model = og.load(proto)
    model.add_lora(rank=2)
    assert model.added == [f"{x}.lora_{half}" for x in stems.split() for half in "AB"]
    assert model.trained_by_default == set(model.added)


def test_training_goes_on_after_a_save_and_leaves_the_base_alone(tmp_path):
    def trained(saves):
        model = og.load(mlp())
        model.add_lora("w*", rank=2)
        trainer = og.Trainer(model, optimizer=og.optim.AdamW(0.01), train=model.trained_by_default)
        losses = []
        for _ in range(10):
            losses.append(trainer.step(mlp_batch()))
            if saves:
                model.save(tmp_path / "m.onnx")
        assert losses[-1] < losses[0]
        return weights_of(model)

    weights, base = trained(saves=True), weights_of(og.load(mlp()))
    assert_same_bits(weights, trained(saves=False))
    assert_same_bits({name: weights[name] for name in base}, base)


def test_no_gradient_of_a_base_weights_size_is_computed():
    model = og.load(mlp())
    model.add_lora("w*", rank=2)
    step = og.Trainer(model, train=model.trained_by_default).graph(mlp_batch())
    products = [x for x in step.nodes if isinstance(x.op, og.ops.Dot)]
    assert products
    assert not [x for x in products if sorted(x.type.shape[-2:]) in ([8, 24], [3, 24])]


def test_edits_combine(tmp_path):
    model, feeds = og.load(mlp()), {"x": normal(4, 8)}
    model.add_lora("w*")
    model.add_dropout("w1", 0.5)
    model.add_head(5)
    assert model.added == ["w1.lora_A", "w1.lora_B", "head.weight", "head.bias"]
    scramble(model)
    saved = checked(model, tmp_path)
    assert not [x for x in saved.graph.initializer if "lora" in x.name or x.name == "w2"]
    assert_close(judge(saved, feeds), model.run(feeds))


def test_an_old_file_lists_its_weights_as_inputs(tmp_path):
    proto = graph("y = MatMul(x, w)", 8, w=W)
    proto.ir_version = 3
    proto.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, W.shape))
    model = adapted(proto, X)
    assert_close(judge(checked(model, tmp_path), X), model.run(X))


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["w3"], "no matrix or layer matches 'w3'.*'w2'"),
        (["b1"], "no matrix or layer matches 'b1'"),
        (["w1"], "adapters already on 'w1'"),
        (["w2", 0], "rank is a positive integer"),
        (["w2", 4, float("nan")], "alpha"),
    ],
)
def test_a_refused_edit_changes_nothing(arguments, message):
    model = og.load(mlp())
    model.add_lora("w1")
    network = model.network
    with pytest.raises(og.Error, match=message):
        model.add_lora(*arguments)
    assert model.network is network

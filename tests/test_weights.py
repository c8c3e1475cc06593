"""Finding the weights, their readable names, and their ties."""

import numpy as np
import onnx
import pytest
from networks import cnn, judge, onnx_model, weights_of
from support import assert_close, normal

import onnxgrad as og
from onnxgrad.onnx_io.sharing import sharing_doubts


def renamed(proto, **names):
    """ONNX's text syntax cannot spell the names that exporters use."""
    for node in proto.graph.node:
        node.name = names.get(node.name, node.name)
        for items in (node.input, node.output):
            items[:] = [names.get(name, name) for name in items]
    for tensor in proto.graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    return proto


def note(proto, name, key, value):
    proto.graph.value_info.add(name=name).metadata_props.add(key=key, value=value)


def test_made_up_names_get_readable_ones_that_patterns_match():
    graph = """g (float[n, 2] x) => (float[n, 2] y) {
        a = MatMul(x, first) b = Add(bias, a) [scoped] c = MatMul(b, second) d = MatMul(c, val_65)
        y = Mul(d, buffer)
    }"""
    weights = {name: normal(2, 2, seed=n) for n, name in enumerate(["first", "second", "val_65"])}
    proto = renamed(
        onnx_model(graph, bias=normal(2), buffer=normal(2, seed=1), **weights),
        first="onnx::MatMul_787",
        bias="layer.0.query.bias",
        second="onnx::MatMul_788",
        scoped="/layer.0/key/MatMul",
    )
    note(proto, "val_65", "pkg.onnxscript.optimizer.folded_from", "['layer.0.value.weight']")
    note(proto, "buffer", "pkg.torch.export.graph_signature.InputSpec.kind", "BUFFER")
    model = og.load(proto)
    assert model.aliases == {
        "onnx::MatMul_787": "layer.0.query.weight",
        "onnx::MatMul_788": "layer.0.key.weight",
        "val_65": "layer.0.value.weight",
    }
    assert set(model.frozen) == {"buffer"}
    trainer = og.Trainer(model, train=["*.query.*", "val_*"])
    assert set(trainer.parameters) == {"onnx::MatMul_787", "layer.0.query.bias", "val_65"}


def test_weights_are_told_from_settings():
    proto = onnx_model(
        """g (float[n, 2] x, float[2] listed) => (float[n, 1] y) {
            inline = Constant<value = float[2, 1] {1, 2}>()
            bias = Constant<value = float[1] {3}>()
            scale = Constant<value = float[1] {0.5}>()
            a = Add(x, listed)
            b = Add(a, mask)
            c = Clip(b, low)
            d = Mul(c, epsilon)
            e = MatMul(d, inline)
            f = Add(e, bias)
            y = Mul(f, scale)
        }""",
        listed=normal(2),
        mask=np.array([0, -1e9], "f4"),
        low=np.array([0], "f4"),
        epsilon=np.float32(0.1),
    )
    model = og.load(proto)
    assert set(model.parameters) == {"listed", "inline", "bias"}
    assert set(model.frozen) == {"mask", "low", "epsilon", "scale"}
    assert set(og.load(cnn()).frozen) == {"mean", "variance"}
    for feeds in ({"x": normal(3, 2)}, {"x": normal(3, 2), "listed": normal(2, seed=4)}):
        assert_close(model.run(feeds), judge(proto, feeds))


def test_weights_in_constant_nodes_and_listed_inputs_train_and_save(tmp_path):
    graph = """g (float[n, 2] x, float[2] b) => (float[n, 2] y) {
        w = Constant<value = float[2, 2] {1, 2, 3, 4}>() z = MatMul(x, w) y = Add(z, b)
    }"""
    model, feeds = og.load(onnx_model(graph, b=normal(2))), {"x": normal(4, 2)}
    before = weights_of(model)
    og.Trainer(model, "mse").step(feeds | {"target": normal(4, 2, seed=1)})
    model.save(tmp_path / "tuned.onnx")
    saved = weights_of(og.load(tmp_path / "tuned.onnx"))
    assert saved.keys() == {"w", "b"} and all((saved[x] != before[x]).all() for x in saved)
    assert_close(judge(tmp_path / "tuned.onnx", feeds), model.run(feeds))


def test_rotary_frequencies_and_scales_are_no_weights_but_a_sine_layers_are():
    graph = """g (int64[n, 1] ids, int64[n, 1] positions) => (float[] y) {
        h = Gather(table, ids) p = Cast<to = 1>(positions) angle = Mul(p, frequencies)
        c = Cos(angle) turned = Mul(h, c) z = MatMul(turned, layer) s = Sin(z)
        big = Resize(s, , scales)
        q = QuantizeLinear<axis = 2>(big, steps) y = DequantizeLinear<axis = 2>(q, steps)
    }"""
    arrays = {"table": normal(5, 4), "frequencies": normal(4), "layer": normal(4, 2)}
    model = og.load(onnx_model(graph, scales=np.ones(3, "f4"), steps=np.ones(2, "f4"), **arrays))
    assert set(model.parameters) == {"table", "layer"}
    assert set(model.frozen) == {"frequencies", "scales", "steps"}


def test_a_sliced_table_gets_its_gradient_summed_over_the_batch():
    graph = """g (float[batch, n, 3] x) => (float[batch, n, 3] y) {
        n = Shape<start = 1, end = 2>(x) part = Slice(table, zero, n, one) y = Add(x, part)
    }"""
    model = og.load(onnx_model(graph, table=normal(1, 9, 3), zero=np.array([0]), one=np.array([1])))
    dy = normal(2, 5, 3)
    expected = np.pad(dy.sum(0, keepdims=True), [(0, 0), (0, 4), (0, 0)])
    assert_close(model.vjp({"x": dy * 2}, {"y": dy})["table"], expected)


@pytest.mark.parametrize(("alias", "second"), [("b2 = Identity(b1)", "b2"), ("", "b1")])
def test_merged_biases_are_reported_and_can_be_untied(alias, second, tmp_path):
    graph = f"""g (float[n, 2] x) => (float[n, 2] y) {{
        {alias} a = Add(x, b1) t = Tanh(a) y = Add(t, {second})
    }}"""
    model, feeds = og.load(onnx_model(graph, b1=np.zeros(2, "f4"))), {"x": normal(4, 2)}
    with pytest.warns(UserWarning, match=r"merged.*untie\('b1'\)"):
        stale = og.Trainer(model, "mse")
    (merged,) = model.vjp(feeds, {"y": normal(4, 2)}).values()
    model.untie("b1")
    assert_close(sum(model.vjp(feeds, {"y": normal(4, 2)}).values()), merged)
    with pytest.raises(og.ArgumentError, match="edited"):
        stale.step(feeds | {"target": normal(4, 2)})
    og.Trainer(model, "mse", og.optim.SGD(0.1)).step(feeds | {"target": normal(4, 2, seed=1)})
    first, other = weights_of(model).values()
    assert (first != other).all() and not sharing_doubts(model.network)
    model.save(tmp_path / "untied.onnx")
    assert_close(judge(tmp_path / "untied.onnx", feeds), model.run(feeds))


@pytest.mark.parametrize("shape", [(5, 3), (3, 3)])
def test_an_embedding_stored_again_transposed_is_reported_and_can_be_tied(shape, tmp_path):
    graph = "g (int64[n] ids) => (float[n, m] y) { h = Gather(table, ids) y = MatMul(h, head) }"
    model = og.load(onnx_model(graph, table=normal(*shape), head=normal(*shape).T.copy()))
    feeds, dy = {"ids": np.array([0, 2, 2, 1])}, {"y": normal(4, shape[0])}
    with pytest.warns(UserWarning, match=r"transposed copy.*tie\('table', 'head'\)"):
        og.Trainer(model)
    apart = model.vjp(feeds, dy)
    model.tie("table", "head")
    assert_close(model.vjp(feeds, dy), [apart["table"] + apart["head"].T])
    og.Trainer(model).step(feeds | {"label": np.arange(4) % 3})
    model.save(tmp_path / "tied.onnx")
    assert [x.name for x in onnx.load(tmp_path / "tied.onnx").graph.initializer] == ["table"]
    assert_close(judge(tmp_path / "tied.onnx", feeds), model.run(feeds))
    with pytest.raises(og.ArgumentError, match="no parameter matches"):
        model.tie("table", "head")


def test_nothing_that_was_compiled_outlives_an_edit():
    graph = "g (float[n] x) => (float[n] y) { h = Mul(x, a) y = Mul(h, b) }"
    model, x = (
        og.load(onnx_model(graph, a=np.full(1, 2, "f4"), b=np.full(1, 3, "f4"))),
        np.ones(2, "f4"),
    )
    function, trainer = og.jit(lambda x: model({"x": x})["y"]), og.Trainer(model, "mse")
    assert_close([function(x), trainer.evaluate({"x": x, "t": x})["loss"]], [6 * x, 25.0])
    model.tie("a", "b")
    assert_close([function(x), model.run({"x": x})["y"]], [4 * x] * 2)
    with pytest.raises(og.ArgumentError, match="edited"):
        trainer.evaluate({"x": x, "t": x})

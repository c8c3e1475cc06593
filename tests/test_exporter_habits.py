"""What exporters and converters do to a network, and must not do to its training."""

import numpy as np
import onnx
import pytest
from networks import judge, onnx_model
from onnx import helper
from support import assert_close, normal
from test_weights import note, renamed

import onnxgrad as og
from onnxgrad import backend

ONE, ZERO = np.ones(1, "f4"), np.zeros(1, "f4")
SCALED = "g (float[n, 2] x) => (float[n, 2] y) { a = Mul(x, first) y = Mul(a, second) }"


def test_the_exported_signature_tells_folded_weights_from_folded_constants():
    proto = onnx_model(SCALED, first=np.ones(2, "f4"), second=normal(2))
    renamed(proto, first="val_1", second="tril")
    proto.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature",
        value="p_gain: PARAMETER target='gain'",
    )
    note(proto, "val_1", "pkg.onnxscript.optimizer.folded_from", "['gain', 'val_0']")
    note(proto, "tril", "pkg.onnxscript.optimizer.folded_from", "['ones', 'val_0']")
    model = og.load(proto)
    assert (dict(model.aliases), list(model.frozen)) == ({"val_1": "gain"}, ["tril"])


def test_torchscript_keeps_weights_in_initializers():
    proto = onnx_model(SCALED, first=np.ones(2, "f4"), second=normal(2))
    renamed(proto, first="onnx::Mul_3", second="/norm/Constant_output_0").producer_name = "pytorch"
    assert list(og.load(proto).parameters) == ["onnx::Mul_3"]


def test_a_frozen_tensor_can_be_made_a_weight(tmp_path):
    model = og.load(onnx_model(SCALED, first=normal(2), second=np.float32(2)))
    with pytest.raises(og.ArgumentError, match=r"a plain number.*unfreeze"):
        og.Trainer(model, train="second")
    assert list(og.Trainer(model, freeze="second").parameters) == ["first"]
    model.unfreeze("second")
    feeds = {"x": normal(4, 2)}
    og.Trainer(model, "mse", og.optim.SGD(0.1), train="second").step(feeds | {"t": normal(4, 2)})
    assert model.parameters["second"].numpy() != 2
    model.save(tmp_path / "m.onnx")
    assert_close(model.run(feeds)["y"], judge(tmp_path / "m.onnx", feeds)["y"])


@pytest.mark.parametrize(
    ("signature", "body", "weights"),
    [
        (
            "(int64[n, 2] x) => (float[n, 2] y)",
            "f = Cast<to = 1>(x) a = Gemm(f, w) y = Sin(a)",
            "w",
        ),
        ("(float[n, 2] x) => (int64[n, 1] y)", "a = Gemm(x, w) y = ArgMax<axis = 1>(a)", "w"),
        ("(float[2, 2] x) => (float[2, 2] y)", "y = Pow(x, w)", "w"),
        (
            "(float[2] x) => (float[2] y)",
            "v = Constant<value_floats = [0.3, 0.7]>() y = Mul(x, v)",
            "v",
        ),
        (
            "(float[n, 2] x) => (float[n, 2] y)",
            "f = Cast<to = 1>(q) s = Mul(f, w) y = Gemm(x, s)",
            "",
        ),
    ],
)
def test_weights_in_unusual_places(signature, body, weights):
    graph = f"g {signature} {{ {body} }}"
    model = og.load(onnx_model(graph, w=normal(2, 2), q=np.eye(2, dtype="i1")))
    assert list(model.parameters) == list(weights)


def test_statistics_are_split_from_the_gain_that_equals_them(tmp_path):
    graph = "g (float[n, 1] x) => (float[n, 1] y) { y = BatchNormalization(x, w, b, b, w) }"
    model, feeds = og.load(onnx_model(graph, w=ONE, b=ZERO)), {"x": np.array([[1], [2]], "f4")}
    gradients = model.vjp(feeds, {"y": np.ones((2, 1), "f4")})
    np.testing.assert_allclose([gradients["w"], gradients["b"]], [[3], [2]], 1e-4)
    og.Trainer(model, "mse", batch_norm="update").step(feeds | {"t": normal(2, 1)})
    model.save(tmp_path / "m.onnx")
    assert_close(model.run(feeds)["y"], judge(tmp_path / "m.onnx", feeds)["y"])


def test_an_input_is_never_split_by_a_coincidence_of_sizes():
    graph = "g (float[1, 3] x, float[n, 3] k) => (float[1, n] y) { y = Gemm<transB = 1>(x, k) }"
    model, x, k = og.load(onnx_model(graph)), normal(4, 3), normal(4, 3, seed=1)
    assert_close(model.run({"x": x[:3], "k": k})["y"], x[:3] @ k.T)
    with pytest.raises(og.InputError, match="one for each example or shared"):
        model.run({"x": x, "k": k})


@pytest.mark.parametrize(
    "body", ["y = Mul(x, w)", "a = Mul(x, w) b = Cast<to = 1>(a) y = Cast<to = 10>(b)"]
)
def test_small_gradients_survive_a_float16_file(body):
    graph = f"g (float16[2] x) => (float16[2] y) {{ {body} }}"
    model, feeds = og.load(onnx_model(graph, w=np.float16([1, 2]))), {"x": np.ones(2, "f2")}
    dy = np.array([1e-9, 1e5], "f4")
    assert model.vjp(feeds, {"y": dy})["w"].tolist() == dy.tolist()
    assert model.run(feeds)["y"].dtype == np.float16


ROOT_IF_POSITIVE = """c = Greater(s, zero) y = If(c) <
    then_branch = a () => (float[1, 1] r) { r = Sqrt(s) },
    else_branch = b () => (float[1, 1] r) { r = Identity(s) }>"""


def test_a_branch_that_is_not_taken_leaves_the_gradient_alone():
    graph = f"g (float[1, 1] s) => (float[1, 1] y) {{ {ROOT_IF_POSITIVE} }}"
    model, s = og.load(onnx_model(graph, zero=np.float32(0))), np.array([[4], [-1], [0]], "f4")
    assert model.vjp({"s": s}, {"y": np.ones_like(s)}, ["s"])["s"].tolist() == [[0.25], [1], [1]]


def test_a_branch_fails_its_checks_only_when_taken():
    graph = """g (float[3] x, int64 limit) => (float[5] y) {
        y = Loop(five, "") <body = step (int64 i, bool go) => (bool on, float item) {
            on = Identity(go) c = Less(i, limit) item = If(c) <
                then_branch = a () => (float r) { r = Gather(x, i) },
                else_branch = b () => (float r) { r = Identity(zero) }>
        }>
    }"""
    model, x = og.load(onnx_model(graph, five=np.int64(5), zero=np.float32(0))), normal(3)
    assert model.run({"x": x, "limit": 3})["y"].tolist() == [*x, 0, 0]
    with pytest.raises(og.RangeError, match="3"):
        model.run({"x": x, "limit": 4})


@pytest.mark.parametrize("last", ["Cast<to = 1>(p)", "Flatten(p)"])
def test_softmax_is_not_applied_twice(last):
    graph = f"g (float[n, 3] x) => (float[n, 3] y) {{ a = Mul(x, w) p = Softmax(a) y = {last} }}"
    trainer = og.Trainer(og.load(onnx_model(graph, w=np.array([5, 1, 1], "f4"))))
    loss = trainer.step({"x": np.array([[1, 0, 0]], "f4"), "label": [0]})
    assert loss == pytest.approx(np.log1p(2 * np.exp(-5)), 1e-4)


def test_examples_of_strings_are_not_merged():
    graph = "g (string[1, 2] x) => (string[1, 2] y) { y = Reshape(x, s) }"
    x = np.array([["a", "b"], ["c", "d"]], object)
    assert og.load(onnx_model(graph, s=np.array([1, -1]))).run({"x": x})["y"].tolist() == x.tolist()


def test_one_example_files_whose_shapes_depend_on_data_say_so():
    model = og.load(onnx_model("g (float[1, 3] x) => (int64[2, n] y) { y = NonZero(x) }"))
    with pytest.raises(og.UnsupportedError, match="one example at a time"):
        model.run({"x": normal(2, 3)})


def test_a_last_batch_of_one_fits_a_squeezed_output():
    graph = "g (float[1, 3] x) => (float[2] y) { a = MatMul(x, w) y = Squeeze(a) }"
    trainer = og.Trainer(og.load(onnx_model(graph, w=normal(3, 2))), "mse", og.optim.SGD(0.05))
    first, last = trainer.fit({"x": normal(5, 3), "t": normal(5, 2)}, 2, batch_size=4)
    assert last["loss"] < first["loss"]


def test_sequences_train_by_steps_and_have_no_gradient_of_their_own():
    graph = "g (seq(float[2]) x) => (float[2] y) { a = SequenceAt(x, first) y = Mul(a, w) }"
    model, feeds = og.load(onnx_model(graph, first=np.int64(0), w=normal(2))), {"x": [normal(2)]}
    trainer, batch = og.Trainer(model, "mse"), feeds | {"t": np.zeros(2, "f4")}
    assert trainer.step(batch) > trainer.step(batch)
    with pytest.raises(og.InputError, match=r"Trainer\.step"):
        trainer.fit(batch)
    with pytest.raises(og.DTypeError, match="no tensor"):
        model.vjp(feeds, {"y": normal(2)}, ["x"])


def test_a_name_that_is_not_text_is_damage():
    data = onnx_model(SCALED, first=ONE, second=ONE).SerializeToString()
    with pytest.raises(og.ModelError, match="UTF-8"):
        og.load(data.replace(b"Mul", b"M\xffl"))


def test_a_node_may_take_one_input_twice():
    (y,) = backend.run_node(helper.make_node("Add", ["a", "a"], ["y"]), [ONE, ONE])
    assert y.tolist() == [2]


def test_saving_never_overwrites_the_weights_of_the_loaded_file(tmp_path):
    proto = onnx_model(SCALED, first=normal(2), second=normal(2, seed=1))
    source = tmp_path / "a.onnx"
    onnx.save(proto, source, save_as_external_data=True, location="b.onnx", size_threshold=0)
    with pytest.raises(og.FileError, match="holds the weights"):
        og.load(source).save(tmp_path / "b.onnx")
    assert_close(og.load(source).parameters["first"].numpy(), normal(2))


def test_a_fed_dropout_mode_survives_saving_inside_a_function(tmp_path):
    graph = """g (float[n] x, bool on) => (float[n] y) { y = local.drop(x, half, on) }
    <domain: "local", opset_import: ["": 17]>
    drop (a, ratio, mode) => (b) { b = Dropout(a, ratio, mode) }"""
    og.load(onnx_model(graph, domains=', "local": 1', half=np.float32(0.5))).save(
        tmp_path / "m.onnx"
    )
    y = judge(tmp_path / "m.onnx", {"x": np.ones(99, "f4"), "on": np.array(True)})["y"]
    assert set(y) == {0, 2}

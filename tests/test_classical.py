"""Models of strings, and pipelines like those that scikit-learn exports."""

import numpy as np
import onnx
import pytest
from networks import judge, onnx_model
from onnx_cases import Case, Fed, ints
from onnx_cases.classical import TEXT, X, forest, ml
from support import assert_close, normal

import onnxgrad as og

PIPELINE = """g (float[n, 3] x) => (string[n] label, seq(map(string, float)) maps) {
    scaled = ai.onnx.ml.Scaler<offset = [1.0, 0.0, -1.0], scale = [0.5, 2.0, 1.0]>(x)
    unit = ai.onnx.ml.Normalizer<norm = "L2">(scaled)
    label, chances = ai.onnx.ml.LinearClassifier<
        coefficients = [1.0, -2.0, 0.5, -1.0, 0.3, 2.0], intercepts = [0.1, -0.2],
        classlabels_strings = ["no", "yes"], post_transform = "SOFTMAX">(unit)
    maps = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(chances)
}"""


def pipeline():
    return onnx_model(PIPELINE, domains=', "ai.onnx.ml": 1')


def test_a_pipeline_gives_labels_and_dictionaries_at_any_batch_size():
    model = og.load(pipeline())
    for size in (4, 1, 7):
        results = model.run({"x": normal(size, 3)})
        assert_close(results, judge(pipeline(), {"x": normal(size, 3)}))
        assert [list(row) for row in results["maps"]] == [["no", "yes"]] * size


def test_gradients_reach_a_pipelines_input():
    def loss(x):
        scaled = (x - [1, 0, -1]) * [0.5, 2, 1]
        unit = scaled / np.linalg.norm(scaled, axis=1, keepdims=True)
        odds = np.exp(unit @ [[1, -1], [-2, 0.3], [0.5, 2]] + [0.1, -0.2])
        return (odds / odds.sum(1, keepdims=True) * dy).sum(1)

    x, dy = normal(4, 3), normal(4, 2)
    slopes = np.transpose([(loss(x + step) - loss(x - step)) / 2e-6 for step in np.eye(3) * 1e-6])
    assert_close(og.load(pipeline()).vjp({"x": x}, {"chances": dy}, ["x"])["x"], slopes)


def test_string_tensors_are_saved_unchanged(tmp_path):
    graph = "g (string[n] x) => (string[2, n] y) { y = StringConcat(start, x) }"
    proto = onnx_model(graph, 20, start=np.array([["naïve "], [""]], object))
    og.load(proto).save(tmp_path / "saved.onnx")
    assert onnx.load(tmp_path / "saved.onnx").graph.initializer == proto.graph.initializer
    model = og.load(tmp_path / "saved.onnx")
    for words in (["a", "b", "a"], ["a", "b", "b"], ["c"]):
        expected = [["naïve " + word for word in words], words]
        assert model.run({"x": words})["y"].tolist() == expected


def test_only_the_strings_that_are_cast_must_be_numbers():
    graph = "g (string[n] x, int64[1] i) => (float[1] y) { s = Gather(x, i) y = Cast<to = 1>(s) }"
    model = og.load(onnx_model(graph))
    assert model.run({"x": ["cat", "2.5"], "i": [1]})["y"] == [2.5]
    with pytest.raises(og.Error, match="'cat' is cast, but is not a number"):
        model.run({"x": ["cat", "2.5"], "i": [0]})


def cyclic_forest():
    case = forest()
    case.attributes["nodes_truenodeids"] = [0] * 7
    return case


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (ml("OneHotEncoder", [Fed(ints(5))], cats_int64s=[1, 2], zeros=0), "the 2 categories"),
        (ml("OneHotEncoder", [TEXT], cats_int64s=[1]), "among numbers"),
        (ml("OneHotEncoder", [TEXT]), "exactly one of"),
        (ml("LabelEncoder", [TEXT], 2, keys_strings=["a"], values_int64s=[1, 2]), "as many"),
        (ml("LinearRegressor", [X], coefficients=[1.0] * 4), "4 coefficients"),
        (ml("LinearRegressor", [X], coefficients=[1.0] * 3, post_transform="PROBIT"), "PROBIT"),
        (ml("Scaler", [X], offset=[1.0, 2.0]), "offset has 2 values"),
        (ml("ZipMap", [X], classlabels_int64s=[1]), "1 labels"),
        (cyclic_forest(), "cycle"),
        (Case("RegexFullMatch", [TEXT], {"pattern": "[[:alpha:]]+"}), "POSIX"),
        (Case("RegexFullMatch", [TEXT], {"pattern": "("}), "cannot be read"),
        (Case("StringNormalizer", [TEXT]), "one row"),
        (Case("StringNormalizer", [TEXT], {"locale": "tr_TR"}), "tr_TR"),
    ],
    ids=lambda x: getattr(x, "op", ""),
)
def test_errors_name_their_cause(case, cause):
    proto, feeds = case.build()
    with pytest.raises(og.Error, match=cause):
        og.load(proto).run(feeds)

"""New heads: what they replace, and how they pool."""

import numpy as np
import pytest
from networks import checked, cnn, decoder, judge, mlp, mlp_batch, onnx_model
from support import assert_close, normal

import onnxgrad as og

MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 0, 1, 1]])
TEXT = {"input_ids": np.arange(15).reshape(3, 5), "attention_mask": MASK}
POOLS = {"mean": lambda x: x.mean(0), "max": lambda x: x.max(0)}
POOLS |= {"first": lambda x: x[0], "last": lambda x: x[-1]}


def encoder(opset=17, dtype="float"):
    real = "float32" if dtype == "float" else dtype
    return onnx_model(
        f"""g (int64[batch, length] input_ids, int64[batch, length] attention_mask)
            => ({dtype}[batch, length, 7] y) {{ e = Gather(table, input_ids) y = MatMul(e, w) }}""",
        opset,
        table=normal(20, 4, dtype=real),
        w=normal(4, 7, dtype=real),
    )


def through_head(model, features):
    weight, bias = (model.parameters[x].numpy() for x in model.added)
    return features @ weight.T + bias


def results(model, feeds, folder, tolerance=1e-5):
    ours = model.run(feeds)
    assert next(iter(ours)) == "logits"
    assert_close(judge(checked(model, folder), feeds), ours, tolerance)
    return ours


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("pool", POOLS)
def test_tokens_are_pooled_over_the_mask(pool, opset, tmp_path):
    model = og.load(encoder(opset))
    model.add_head(3, pool=pool)
    ours = results(model, TEXT, tmp_path)
    pooled = [POOLS[pool](x[seen == 1]) for x, seen in zip(ours["y"], MASK, strict=True)]
    assert_close(ours["logits"], through_head(model, np.array(pooled)))
    assert model.outputs["logits"].shape == ("batch", 3)


@pytest.mark.parametrize("opset, dtype", [(7, "float"), (17, "float16")])
def test_old_opsets_and_half_precision(opset, dtype, tmp_path):
    model = og.load(encoder(opset, dtype))
    model.add_head(2)
    assert results(model, TEXT, tmp_path, 1e-2)["logits"].dtype == model.outputs["y"].dtype


def test_padding_that_is_not_finite_stays_out_of_the_pool():
    model = og.load(encoder())
    model.add_head(2)
    feeds = TEXT | {"input_ids": np.where(MASK, TEXT["input_ids"], 19)}
    expected = model.run(feeds)["logits"]
    table = model.parameters["table"]
    table.assign(og.where(og.arange(20)[:, None] == 19, np.nan, table))
    assert_close(model.run(feeds)["logits"], expected)


def test_a_mask_that_may_mean_the_opposite_is_not_guessed_at():
    proto = encoder()
    proto.graph.input[1].name = "key_padding_mask"
    with pytest.warns(UserWarning, match="'key_padding_mask' is no attention mask"):
        og.load(proto).add_head(2)


def test_without_pooling_each_place_is_classified(tmp_path):
    model = og.load(encoder())
    model.add_head(3, pool=None)
    assert results(model, TEXT, tmp_path)["logits"].shape == (3, 5, 3)
    model = og.load(cnn(0))
    model.add_head(4, on="relu", pool=None)
    assert results(model, {"x": normal(2, 3, 8, 9)}, tmp_path)["logits"].shape == (2, 4, 8, 9)


def test_a_final_classifier_is_replaced_with_all_that_follows_it(tmp_path):
    proto = onnx_model(
        """g (float[n, 8] x) => (float[n, 3] chances, float[n, 6] h, int64[n, 1] label) {
            z = MatMul(x, w1) h = Relu(z) p = MatMul(h, w2) s = Add(b2, p) chances = Softmax(s)
            label = ArgMax<axis = 1>(s) }""",
        11,
        w1=normal(8, 6),
        w2=normal(6, 3),
        b2=normal(3),
    )
    model = og.load(proto)
    for classes in (4, 5):  # The second replaces the first.
        model.add_head(classes)
        assert list(model.parameters) == ["w1", "head.weight", "head.bias"]
    ours = results(model, {"x": normal(2, 8)}, tmp_path)
    assert list(ours) == ["logits", "h"]
    assert_close(ours["logits"], through_head(model, ours["h"]))


def test_a_language_models_head_is_replaced_and_padding_ignored():
    model = og.load(decoder())
    model.add_head(2, pool="last")
    assert "table" in model.parameters and "head" not in model.network.names
    alone = {name: x[2:, 3:] for name, x in TEXT.items()}
    assert_close(model.run(TEXT)["logits"][2:], model.run(alone)["logits"])


@pytest.mark.parametrize(
    "ending, shape, axes",
    [
        ("y = Relu(c)", "n, 6, h, w", (2, 3)),
        ("y = Transpose<perm = [0, 2, 3, 1]>(c)", "n, h, w, 6", (1, 2)),
    ],
)
def test_spatial_axes_are_pooled(ending, shape, axes, tmp_path):
    text = f"g (float[n, channels, h, w] x) => (float[{shape}] y) {{ c = Conv(x, f) {ending} }}"
    model = og.load(onnx_model(text, f=normal(6, 2, 1, 1)))
    model.add_head(3)
    ours = results(model, {"x": normal(2, 2, 5, 7)}, tmp_path)
    assert_close(ours["logits"], through_head(model, ours["y"].mean(axes)))


def test_a_head_on_the_old_logits_renames_them(tmp_path):
    model = og.load(mlp())
    model.add_head(2, on="logits")
    ours = results(model, {"x": normal(4, 8)}, tmp_path)
    assert_close(ours["logits"], through_head(model, ours["base_logits"]))


def test_a_new_head_trains_with_its_backbone():
    model = og.load(mlp(batch=1))
    model.add_head(3)
    assert model.trained_by_default == set(model.parameters)
    trainer = og.Trainer(model, optimizer=og.optim.AdamW(0.05))
    losses = [trainer.step(mlp_batch()) for _ in range(30)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    "options, message",
    [
        ({"classes": 0}, "classes is a positive integer"),
        ({"classes": 2, "on": "why"}, "no tensor 'why'.*'y'"),
        ({"classes": 2, "on": "input_ids"}, "a head takes floats"),
        ({"classes": 2, "pool": "median"}, "pool is one of"),
        ({"classes": 2, "pool": "last"}, "needs CumSum, and the file's opset 9"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(og.Error, match=message):
        og.load(encoder(9)).add_head(**options)

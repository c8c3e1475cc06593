import copy

import numpy as np
import pytest
from networks import (
    cnn,
    inputs_of,
    judge,
    mlp,
    mlp_batch,
    onnx_model,
    transformer,
    transformer_batch,
    weights_of,
)
from support import assert_close, assert_same_bits, normal

import onnxgrad as og


def loss_gradients(model, batch):
    logits = model.run(inputs_of(batch))["logits"].astype(float)
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    return model.vjp(
        inputs_of(batch), {"logits": (shares - np.eye(3)[batch["label"]]) / len(logits)}
    )


@pytest.mark.parametrize("clip_norm", [None, 0.01])
def test_sgd_follows_the_gradient_and_the_schedule(clip_norm):
    model, batch = og.load(mlp()), mlp_batch()
    trainer = og.Trainer(
        model, optimizer=og.optim.SGD(lambda step: 0.5 / (1 + step)), clip_norm=clip_norm
    )
    for rate in (0.5, 0.25):
        before, gradients = weights_of(model), loss_gradients(model, batch)
        rate *= (
            clip_norm / np.sqrt(sum((g**2).sum() for g in gradients.values())) if clip_norm else 1
        )
        trainer.step(batch)
        assert_close(
            weights_of(model),
            {name: before[name] - rate * g for name, g in gradients.items()},
            1e-6,
        )


def test_adamw_follows_its_formula():
    model, batch = og.load(mlp()), mlp_batch()
    trainer = og.Trainer(model, optimizer=og.optim.AdamW(0.01, weight_decay=0.1))
    weight, mean, square = weights_of(model)["w1"].astype(float), 0, 0
    for step in range(1, 6):
        g = loss_gradients(model, batch)["w1"].astype(float)
        mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
        weight = weight * 0.999 - 0.01 * mean / (1 - 0.9**step) / (
            np.sqrt(square / (1 - 0.999**step)) + 1e-8
        )
        trainer.step(batch)
        assert_close(model.parameters["w1"], weight)


def test_fit_learns_and_the_saved_file_agrees(tmp_path):
    model, test = og.load(mlp(ratio=0.1)), mlp_batch(203, seed=1)
    trainer = og.Trainer(model, "cross_entropy", og.optim.AdamW(0.02))
    history = trainer.fit(mlp_batch(1000), epochs=8, batch_size=48, validation=test)
    assert history[-1]["loss"] < history[0]["loss"] / 2 and history[-1]["validation_accuracy"] > 0.9
    model.save(tmp_path / "tuned.onnx")
    logits = judge(tmp_path / "tuned.onnx", inputs_of(test))["logits"]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(203), test["label"]]
    assert_close(
        trainer.evaluate(test), [losses.mean(), (logits.argmax(1) == test["label"]).mean()]
    )


WORK = {
    "mlp": (lambda: mlp(700, 0.2), lambda: mlp_batch(300)),
    "cnn": (cnn, lambda: {"x": normal(8, 3, 33, 30), "label": np.arange(8) % 3}),
    "transformer": (lambda: transformer(width=96), lambda: transformer_batch(8, 41)),
}


@pytest.mark.parametrize(("make", "batch"), WORK.values(), ids=WORK)
def test_same_bits_on_one_two_and_three_threads(make, batch):
    def train(threads, seed=0):
        model = og.load(make(), threads=threads)
        trainer = og.Trainer(model, seed=seed, clip_norm=1.0)
        assert (max(x.tiles for x in trainer.plan(batch()).steps) >= threads) or threads == 1
        return [np.float32(trainer.step(batch())) for _ in range(3)], weights_of(model)

    expected = train(1)
    assert_same_bits([train(2), train(3)], [expected] * 2)
    assert (train(1, seed=1)[0] != expected[0]) == (make is not cnn)  # That one has no dropout.


def test_every_step_draws_new_masks():
    trainer = og.Trainer(og.load(mlp(ratio=0.5)), optimizer=og.optim.SGD(0.0))
    assert len({trainer.step(mlp_batch()) for _ in range(5)}) == 5


BATCH = transformer_batch()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"ids": None, "id": BATCH["ids"]}, og.InputError, "'ids' is missing.*'id'"),
        ({"ids": BATCH["ids"] * 1.0}, og.InputError, "'ids' .* got float"),
        ({"ids": BATCH["ids"][0]}, og.InputError, r"'ids' .* got int64\[9\]"),
        ({"ids": BATCH["ids"] * 0 - 51}, og.RangeError, "'ids', the index -51"),
        (
            {"label": np.array([0, 3, 1])},
            og.RangeError,
            "'label', the label 3 is out of range for 3",
        ),
        ({"label": np.array([0, -1, 1])}, og.RangeError, "'label', the label -1"),
        ({"label": np.array([0, 1])}, og.ShapeError, r"'label', the labels are int64\[2\]"),
        ({"label": np.zeros(3)}, og.DTypeError, "'label', class labels must be integers"),
        ({"label": None}, og.InputError, "target; the batch has none"),
        ({"extra": np.zeros(3)}, og.InputError, "'label', 'extra'"),
        ({"mask": BATCH["mask"] * 10**9}, og.NonFiniteError, "the loss is nan"),
        ({name: x[:0] for name, x in BATCH.items()}, og.Error, "empty"),
    ],
)
def test_a_failed_step_is_named_and_changes_nothing(change, error, message):
    models = [og.load(transformer(layers=1)) for _ in range(2)]
    failing, clean = trainers = [og.Trainer(model) for model in models]
    assert failing.step(BATCH) == clean.step(BATCH)
    with pytest.raises(error, match=message):
        failing.step({name: x for name, x in (BATCH | change).items() if x is not None})
    assert_same_bits(*map(weights_of, models))
    for trainer in trainers:  # So the moments, the step count and the masks are untouched too.
        trainer.step(BATCH)
    assert_same_bits(*map(weights_of, models))


def test_an_infinite_gradient_of_a_finite_loss_is_not_committed():
    model = og.load(cnn())
    before = model.run({"x": normal(2, 3, 8, 8)}, training=False)
    trainer = og.Trainer(model, lambda t: og.sqrt(abs(t["logits"] * 0).sum()))
    with pytest.raises(og.NonFiniteError, match="gradient's norm"):
        trainer.step({"x": normal(2, 3, 8, 8)})
    assert_same_bits(model.run({"x": normal(2, 3, 8, 8)}, training=False), before)


def batch_norm(training_mode):
    outputs = "y, m, v" if training_mode else "y"
    attributes = f"training_mode = {training_mode}, momentum = 0.9"
    node = f"BatchNormalization<{attributes}>(x, gain, bias, mean, var)"
    vectors = {
        name: np.array([x], "f4") for name, x in {"gain": 1, "bias": 0, "mean": 0, "var": 1}.items()
    }
    return onnx_model(f"g (float[n, 1] x) => (float[n, 1] y) {{ {outputs} = {node} }}", **vectors)


@pytest.mark.parametrize(
    ("in_file", "option", "updates"),
    [(1, None, True), (0, None, False), (0, "update", True), (1, "frozen", False)],
)
def test_running_statistics(in_file, option, updates, tmp_path):
    model, x = og.load(batch_norm(in_file)), np.array([[0], [4]], "f4")
    model.run({"x": x}, training=True)  # Only a trainer changes them.
    og.Trainer(model, "mse", og.optim.SGD(0.0), batch_norm=option).step({"x": x, "target": x})
    model.save(tmp_path / "saved.onnx")
    mean, variance = (0.2, 1.3) if updates else (0, 1)
    for rows in (x, x[1:]):
        assert_close(
            judge(tmp_path / "saved.onnx", {"x": rows})["y"],
            (rows - mean) / np.sqrt(variance + 1e-5),
        )


def test_only_chosen_and_reached_weights_move_and_the_rest_cost_nothing():
    def moved(**options):
        model = og.load(mlp())
        before, trainer = weights_of(model), og.Trainer(model, **options)
        trainer.step(mlp_batch())
        products = sum("Dot" in step.label for step in trainer.plan(mlp_batch()).steps)
        return {
            name for name, x in weights_of(model).items() if (x != before[name]).any()
        }, products

    assert moved() == ({"w1", "b1", "w2", "b2"}, 5)
    assert moved(train=["*2"]) == ({"w2", "b2"}, 3)
    assert moved(train="w*", freeze="w2") == ({"w1"}, 4)
    with pytest.warns(UserWarning, match="does not reach 'w2', 'b2'"):
        assert moved(loss=lambda t: t["hidden"].mean()) == ({"w1", "b1"}, 2)
    with pytest.raises(og.ArgumentError, match=r"matches 'W1'.*'w1'"):
        moved(train="W1")


def test_accumulation_weighs_batches_by_their_targets():
    batch, whole, parts = mlp_batch(16), og.load(mlp()), og.load(mlp())
    one, two = (
        og.Trainer(m, optimizer=og.optim.SGD(0.5, 0.9), accumulate=n)
        for m, n in ((whole, 1), (parts, 2))
    )
    for _ in range(3):
        one.step(batch)
        for rows in (slice(13), slice(13, None)):
            two.step({name: x[rows] for name, x in batch.items()})
    assert_close(weights_of(parts), weights_of(whole))


def test_losses_by_name_by_function_and_by_objective_agree():
    def objective(model, batch):
        return og.cross_entropy(model({"x": batch["x"]})["logits"], batch["label"])

    ways = [
        {},
        {"loss": lambda t: og.cross_entropy(t["logits"], t["label"])},
        {"objective": objective},
    ]
    trainers = [og.Trainer(og.load(mlp(ratio=0.3)), **way) for way in ways]
    assert len({(x.step(mlp_batch()), x.step(mlp_batch())) for x in trainers}) == 1
    with pytest.raises(og.InputError, match="'hidden' is both"):
        og.Trainer(og.load(mlp()), lambda t: t["hidden"].sum()).step(
            mlp_batch() | {"hidden": normal(16)}
        )
    with pytest.raises(og.ShapeError, match=r"target is float32\[16\] and the prediction"):
        og.Trainer(og.load(mlp()), "mse").step({"x": normal(16, 8), "y": normal(16)})


def test_a_final_softmax_is_not_applied_twice():
    def first_loss(last):
        graph = f"g (float[n, 8] x) => (float[n, 3] y) {{ z = MatMul(x, w) y = {last}(z) }}"
        return og.Trainer(og.load(onnx_model(graph, w=normal(8, 3)))).step(mlp_batch())

    assert first_loss("Softmax") == first_loss("Identity")


def test_a_waiting_tensor_keeps_the_weights_from_before_a_step():
    model = og.load(mlp())
    expected, waiting = model.run({"x": normal(2, 8)}), model({"x": normal(2, 8)})
    og.Trainer(model, optimizer=og.optim.SGD(1.0)).step(mlp_batch())
    assert_close(waiting, expected)


def test_labels_never_count_along_the_batch():
    with pytest.raises(og.ShapeError, match=r"'label' is int64\[3\].*a row each"):
        og.Trainer(og.load(mlp())).step(mlp_batch(16) | {"label": np.array([15, 9, 4])})


def test_a_teacher_is_left_as_it_is():
    student, feeds = og.load(cnn()), {"x": normal(4, 3, 8, 8)}
    teacher = copy.deepcopy(student)
    before = teacher.run(feeds, training=False)

    def objective(model, batch):
        return og.mse(model(batch)["logits"], 2 * teacher(batch)["logits"])

    og.Trainer(student, objective=objective).step(feeds)
    assert_same_bits(teacher.run(feeds, training=False), before)
    assert all((x != weights_of(teacher)[name]).any() for name, x in weights_of(student).items())


def test_a_loss_function_is_weighed_by_its_targets_and_fit_leaves_nothing_waiting():
    graph = "g (float[n, length, 2] x) => (float[n, length, 3] y) { y = MatMul(x, w) }"
    models = [og.load(onnx_model(graph, w=normal(2, 3))) for _ in range(3)]
    losses = ["cross_entropy", lambda t: og.cross_entropy(t["y"], t["label"], axis=-1)]
    batches = [{"x": normal(2, n, 2), "label": np.ones((2, n), int)} for n in (2, 9)]
    for model, loss in zip(models, losses, strict=False):
        list(map(og.Trainer(model, loss, og.optim.SGD(1.0), accumulate=2).step, batches))
    assert_close(*map(weights_of, models[:2]))
    og.Trainer(models[2], accumulate=4).fit(batches[1], batch_size=1)
    assert (weights_of(models[2])["w"] != normal(2, 3)).all()


def test_adam_starts_afresh_for_a_weight_that_joins_later():
    model, optimizer = og.load(mlp()), og.optim.Adam(0.01)
    og.Trainer(model, optimizer=optimizer, train="*2").fit(mlp_batch(), epochs=200)
    og.Trainer(model, optimizer=optimizer).step(mlp_batch())
    assert_close(abs(weights_of(model)["w1"] - normal(24, 8)).max(), 0.01)


def test_numpy_cannot_cut_the_gradient_of_a_loss():
    with pytest.raises(og.TraceError, match="onnxgrad's functions"):
        og.Trainer(og.load(mlp()), lambda t: np.exp(t["logits"]).sum() + t["z"].sum()).step(
            mlp_batch()
        )

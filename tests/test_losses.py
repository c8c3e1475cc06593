import itertools

import numpy as np
import pytest
from networks import mlp, mlp_batch, onnx_model, weights_of
from support import assert_close, assert_same_bits, normal

import onnxgrad as og
from onnxgrad.train.objectives import LOSSES


def log_softmax(x):
    return x - np.logaddexp.reduce(x.astype(float), -1, keepdims=True)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def linear(ending="y = Identity(z)", classes=3, gain=1, opset=17, outputs="float[n, c] y"):
    graph = f"g (float[n, 8] x) => ({outputs}) {{ z = MatMul(x, w) {ending} }}"
    return og.load(onnx_model(graph, opset, w=gain * normal(8, classes)))


X, TO, LABELS = normal(16, 8), normal(16, 3), mlp_batch()["label"]
Z, SHARES, ROWS = X @ normal(8, 3), np.exp(log_softmax(TO)), np.arange(16)
COSINES = unit(Z) @ unit(TO).T / 0.05
FORMULAS = {
    "cross_entropy": (LABELS, -log_softmax(Z)[ROWS, LABELS]),
    "nll": (LABELS, -Z[ROWS, LABELS]),
    "binary_cross_entropy": (SHARES, np.logaddexp(0, Z) - Z * SHARES),
    "mse": (TO, (Z - TO) ** 2),
    "l1": (TO, abs(Z - TO)),
    "huber": (TO, np.where(abs(Z - TO) < 1, (Z - TO) ** 2 / 2, abs(Z - TO) - 0.5)),
    "kl_divergence": (SHARES, (SHARES * (log_softmax(TO) - log_softmax(Z))).sum(1)),
    "cosine": (TO, 1 - (unit(Z) * unit(TO)).sum(1)),
    "contrastive": (TO, -np.diag(log_softmax(COSINES) + log_softmax(COSINES.T)) / 2),
}


@pytest.mark.parametrize("name", [x for x in LOSSES if x not in ("ctc", "next_token")])
def test_named_losses_follow_their_formulas(name):
    target, each = FORMULAS[name]
    assert_close(og.Trainer(linear(), name).step({"x": X, "to": target}), each.mean())


def test_ctc_sums_over_every_alignment():
    logits, rows, frames = normal(4, 5, 3), [(1, 1), (2, 1, 2), (), (2,)], [5, 4, 3, 1]
    expected = [
        -np.logaddexp.reduce(
            [
                logs[range(count), path].sum()
                for path in itertools.product(range(3), repeat=count)
                if tuple(label for label, _ in itertools.groupby(path) if label) == row
            ]
        )
        for logs, row, count in zip(log_softmax(logits), rows, frames, strict=True)
    ]
    labels = [[*row, *[-100] * (3 - len(row))] for row in rows]
    assert_close(og.ctc_loss(logits, labels, frames, reduction="none"), np.array(expected))
    with pytest.raises(og.RangeError, match="a row of 2 labels cannot be aligned"):
        og.ctc_loss(logits, labels, [2, 4, 3, 1]).numpy()


def test_ctc_by_name_trains_at_any_length():
    graph = "g (float[n, t, 8] x) => (float[n, t, 4] y) { y = MatMul(x, w) }"
    trainer = og.Trainer(og.load(onnx_model(graph, w=normal(8, 4))), "ctc", og.optim.Adam(0.1))
    for frames, length in ((7, 2), (12, 5), (3, 3)):
        batch = {"x": normal(3, frames, 8), "text": np.tile(np.arange(length) % 3 + 1, (3, 1))}
        batch["label_counts"] = np.array([length, 1, 2])
        logits = trainer.model.run({"x": batch["x"]})["y"]
        expected = og.ctc_loss(logits, batch["text"], label_counts=batch["label_counts"])
        losses = [trainer.step(batch) for _ in range(8)]
        assert_close(losses[0], expected)
        assert losses[-1] < losses[0]


def language_model():
    graph = """g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 7] logits) {
        logits = Gather(table, input_ids)
    }"""
    return og.load(onnx_model(graph, table=normal(7, 7)))


def padded(texts, left, length=6):
    widths = [(length - len(x), 0) if left else (0, length - len(x)) for x in texts]
    return {
        "input_ids": np.array([np.pad(x, w) for x, w in zip(texts, widths, strict=True)]),
        "attention_mask": np.array(
            [np.pad([1] * len(x), w) for x, w in zip(texts, widths, strict=True)]
        ),
    }


@pytest.mark.parametrize("left", [False, True])
def test_next_token_skips_padding_and_batches_count_by_their_targets(left):
    texts, logs = [[1, 0, 3, 4, 5, 6], [2, 2], [4], [6, 0, 1]], log_softmax(normal(7, 7))
    expected = -np.mean([logs[a, b] for text in texts for a, b in itertools.pairwise(text)])
    data = padded(texts, left)
    whole, parts = (
        og.Trainer(language_model(), "next_token", og.optim.SGD(1.0), accumulate=n) for n in (1, 9)
    )
    assert_close(whole.evaluate(data, batch_size=1), {"loss": expected})
    assert_close(whole.step(data), expected)
    assert_close(parts.fit(data, batch_size=1)[0]["loss"], expected)
    assert_close(weights_of(parts.model), weights_of(whole.model))


def test_next_token_can_leave_out_a_prompt():
    batch = padded([[1, 2, 3, 4]], left=False) | {"labels": np.array([[-100, -100, -100, 4, 0, 0]])}
    loss = og.Trainer(language_model(), "next_token").step(batch)
    assert_close(loss, -log_softmax(normal(7, 7))[3, 4])


def test_class_weights_weigh_batches_but_not_accuracy():
    weight, labels = np.array([5, 1, 0.1]), np.where(ROWS % 5 == 0, -100, LABELS)
    trainer = og.Trainer(linear(), lambda t: og.cross_entropy(t["y"], t["to"], weight=weight))
    counted = labels >= 0
    loss = np.average(-log_softmax(Z)[ROWS, LABELS], weights=weight[LABELS] * counted)
    accuracy = (Z.argmax(1) == LABELS)[counted].mean()
    assert_close(trainer.evaluate({"x": X, "to": labels}, 3), {"loss": loss, "accuracy": accuracy})
    with pytest.raises(og.InputError, match="no targets that count"):
        trainer.evaluate({"x": X, "to": labels * 0 - 100})


@pytest.mark.parametrize(
    ("ending", "opset"),
    [
        ("y = Softmax(z)", 17),
        ("y = Softmax(z)", 11),
        ("y = LogSoftmax(z)", 17),
        (
            "m = ReduceMax<axes = [1]>(z) s = Sub(z, m) e = Exp(s) "
            "t = ReduceSum<axes = [1]>(e) y = Div(e, t)",
            11,
        ),
        ("p = Softmax(z) y = Log(p)", 17),
        ("t = Transpose(z) p = Softmax<axis = 0>(t) d = Transpose(p) y = Cast<to = 1>(d)", 17),
    ],
)
def test_a_softmax_trains_from_its_logits_even_where_it_has_saturated(ending, opset):
    def trained(model, loss):
        loss = og.Trainer(model, loss, og.optim.SGD(1.0)).step({"x": X, "to": LABELS})
        return loss, weights_of(model)

    expected = trained(linear(gain=100), "cross_entropy")
    for loss in ("cross_entropy", "nll", lambda t: og.cross_entropy(t["y"], t["to"])):
        assert_close(trained(linear(ending, gain=100, opset=opset), loss), expected)


PAIR = (
    "p = Sigmoid(z) one = Constant<value_float = 1.0>() q = Sub(one, p) y = Concat<axis = 1>(q, p)"
)


@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy"])
@pytest.mark.parametrize(
    ("ending", "shape"),
    [
        ("y = Identity(z)", (16,)),
        ("y = Identity(z)", (16, 1)),
        ("y = Sigmoid(z)", (16,)),
        ("y = Sigmoid(z)", (16, 1)),
        ("p = Sigmoid(z) a = Constant<value_ints = [1]>() y = Squeeze(p, a)", (16,)),
        (PAIR, (16,)),
    ],
)
def test_one_logit_is_a_binary_classifier(ending, shape, loss):
    z, yes = 100 * (X @ normal(8, 1))[:, 0], LABELS % 2
    results = og.Trainer(linear(ending, 1, 100), loss).evaluate({"x": X, "to": yes.reshape(shape)})
    assert_close(results, [(np.logaddexp(0, z) - z * yes).mean(), ((z > 0) == yes).mean()])


def test_several_sigmoids_each_learn_their_class_against_the_rest():
    model = linear(
        "y = Sigmoid(z) best = ArgMax<axis = 1>(y)", outputs="int64[n] best, float[n, 3] y"
    )
    loss = (np.logaddexp(0, Z) - Z * np.eye(3)[LABELS]).mean()
    results = og.Trainer(model).evaluate({"x": X, "to": LABELS})
    assert_close(results, [loss, (Z.argmax(1) == LABELS).mean()])


def test_outside_a_trainer_an_operand_is_only_its_values():
    shares = og.softmax(Z)
    assert_same_bits(og.cross_entropy(shares, LABELS), og.cross_entropy(shares.numpy(), LABELS))


def test_masked_classes_and_extreme_logits_have_finite_gradients():
    logits, shares = np.array([[0, -np.inf, 1e4]], "f4"), np.array([[0.5, 0, 0.5]], "f4")
    for loss in (og.cross_entropy, og.kl_divergence):
        assert_close(og.grad(loss)(logits, shares), np.array([[-0.5, 0, 0.5]]))
    gradient = og.grad(og.binary_cross_entropy)(np.array([-1e4, 0, 1e4], "f4"), [1, 1, 1])
    assert_close(gradient, np.array([-1, -0.5, 0]) / 3)


def test_a_loss_inside_vmap_counts_by_examples():
    def loss(t):
        return og.vmap(og.cross_entropy)(t["logits"], t["label"]).mean()

    results = [og.Trainer(og.load(mlp()), x).evaluate(mlp_batch(), 5) for x in (loss, None)]
    assert_close(*[x["loss"] for x in results])


@pytest.mark.parametrize(
    ("compute", "error", "message"),
    [
        *[
            (lambda loss=loss: loss(Z, TO[:, :1]), og.ShapeError, "the same shape")
            for loss in (og.l1, og.huber, og.binary_cross_entropy, og.kl_divergence, og.cosine_loss)
        ],
        (lambda: og.binary_cross_entropy(Z, 2 * SHARES), og.RangeError, "no probability"),
        (lambda: og.kl_divergence(Z, TO), og.RangeError, "no probability"),
        (lambda: og.cross_entropy(Z, LABELS, weight=[1, 2]), og.ShapeError, "for each class"),
        (lambda: og.cross_entropy(Z, LABELS, label_smoothing=2), og.ArgumentError, "at most 1"),
        (lambda: og.cross_entropy(Z[None], SHARES[None]), og.ShapeError, "pass axis="),
        (lambda: og.mse(Z, TO, reduction="max"), og.ArgumentError, "reduction"),
        (lambda: og.huber(Z, TO, 0), og.ArgumentError, "delta"),
        (lambda: og.cosine_loss(Z, TO, LABELS), og.RangeError, "not 2"),
        (lambda: og.ctc_loss(Z[None], [[1, 0]]), og.RangeError, "the label 0 is the blank"),
        (lambda: og.ctc_loss(Z[None], [[1]], [17]), og.RangeError, "frame_counts holds 17"),
        (lambda: og.next_token_loss(Z[None], [[1]]), og.ShapeError, "the tokens need"),
    ],
)
def test_operands_that_make_no_sense(compute, error, message):
    with pytest.raises(error, match=message):
        compute().numpy()


def test_a_sequence_may_be_as_long_as_there_are_classes():
    graph = "g (float[n, t, 8] x) => (float[n, t, 3] y) { y = MatMul(x, w) }"
    batch = {"x": X[:12].reshape(4, 3, 8), "tags": LABELS[:12].reshape(4, 3)}
    loss = og.Trainer(og.load(onnx_model(graph, w=normal(8, 3)))).step(batch)
    assert_close(loss, FORMULAS["cross_entropy"][1][:12].mean())


def test_nll_of_some_of_the_classes_does_not_normalise_them_again():
    trainer = og.Trainer(linear("y = LogSoftmax(z)"), lambda t: og.nll(t["y"][:, :2], t["to"]))
    assert_close(trainer.step({"x": X, "to": LABELS % 2}), -log_softmax(Z)[ROWS, LABELS % 2].mean())


def test_probabilities_that_are_normalised_again_as_scikit_learn_does():
    graph = """g (float[n, 8] x) => (float[n, 3] y) {
        z = MatMul(x, w) p = Softmax(z) y = ai.onnx.ml.Normalizer<norm = "L1">(p)
    }"""
    model = og.load(onnx_model(graph, domains=', "ai.onnx.ml": 1', w=normal(8, 3)))
    assert_close(
        og.Trainer(model).step({"x": X, "to": LABELS}), FORMULAS["cross_entropy"][1].mean()
    )

import numpy as np
import pytest
from networks import mlp, mlp_batch, onnx_model, weights_of
from support import assert_close, assert_same_bits, normal

import onnxgrad as og


def test_lamb_follows_its_paper():
    """Algorithm 2 of You et al. (2020), with the identity for its scaling function."""
    graph = "g (float[n, 8] x) => (float[n, 3] y) { y = Gemm(x, w, b) }"
    weights = {"w": normal(8, 3), "b": np.zeros(3, "f4")}  # A norm of 0 must not hold it still.
    model = og.load(onnx_model(graph, **weights))
    trainer = og.Trainer(model, "mse", og.optim.LAMB(0.02, weight_decay=0.1))
    means, squares = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for step in range(1, 21):
        x, y = normal(16, 8, seed=step), normal(16, 3, seed=step)
        dy = 2 * (x.astype(float) @ weights["w"] + weights["b"] - y) / y.size
        for name, g in {"w": x.T @ dy, "b": dy.sum(0)}.items():
            means[name] = m = 0.9 * means[name] + 0.1 * g
            squares[name] = v = 0.999 * squares[name] + 0.001 * g * g
            w = weights[name]
            r = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-6) + 0.1 * w
            weights[name] = w - 0.02 * (np.linalg.norm(w) / np.linalg.norm(r) or 1) * r
        trainer.step({"x": x, "target": y})
    assert_close(weights_of(model), weights)


@pytest.mark.parametrize("name", og.optim.OPTIMIZERS)
def test_each_optimizer_learns_in_one_pass_over_a_weight_and_resumes(name, tmp_path):
    def make():
        optimizer = og.optim.OPTIMIZERS[name](0.5 if name in ("sgd", "adadelta") else 0.01)
        return og.Trainer(og.load(mlp()), optimizer=optimizer, train="w1", average=0.9)

    trainer, resumed, batch = make(), make(), mlp_batch()
    passes = [
        launch
        for launch in trainer.plan(batch).steps
        if "optimizer" in launch.origin and any(x.size == 24 * 8 for x in launch.reads)
    ]
    assert len(passes) == 1 or name == "lamb"  # That one needs its norms first.
    losses = [trainer.step(batch) for _ in range(10)]
    assert losses[-1] < losses[0]
    trainer.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    assert [resumed.step(batch) for _ in range(3)] == [trainer.step(batch) for _ in range(3)]


def test_groups_override_in_order_and_may_have_their_own_schedule():
    def moves(optimizer):
        model = og.load(mlp())
        before = weights_of(model)
        og.Trainer(model, optimizer=optimizer).step(mlp_batch())
        return [abs(x - before[name]).max() for name, x in weights_of(model).items()]

    groups = {"w*": {"lr": lambda step: 0.2}, ("w2", "b2"): {"lr_scale": 2}, "b2": {"lr": 0}}
    # Adam's first step moves every weight by the learning rate.
    assert_close(moves(og.optim.Adam(0.1, groups=groups)), [0.2, 0.1, 0.4, 0.0])
    with pytest.raises(og.ArgumentError, match=r"matches 'W1'.*'w1'"):
        moves(og.optim.Adam(groups={"W1": {"lr": 0}}))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: og.optim.SGD(-1), "learning rate"),
        (lambda: og.optim.SGD(nesterov=True), "needs a momentum"),
        (lambda: og.optim.Adamax(betas=(0.9, 1)), r"betas\[1\].*below 1"),
        (lambda: og.optim.Adadelta(rho=1.5), "rho.*at most 1"),
        (lambda: og.optim.RMSprop(eps=float("nan")), "eps"),
        (lambda: og.optim.Adam(groups={"*": {"decay": 0}}), "no setting 'decay'.*'weight_decay'"),
        (lambda: og.optim.Adam(groups={"*": {"eps": -1}}), "eps"),
        (lambda: og.optim.Adam(groups=[{"params": []}]), "groups maps globs"),
        (lambda: og.optim.Adam(sparse="table"), "groups="),
        (lambda: og.optim.Linear(0.1, 5, warmup=9), "longer than 5 steps"),
        (lambda: og.optim.Cosine(0.1)(0), "needs steps="),
        (lambda: og.Trainer(og.load(mlp()), average=2), "average"),
        (lambda: og.Trainer(og.load(mlp())).averaged(), "keeps no average"),
    ],
)
def test_settings_that_make_no_sense(make, message):
    with pytest.raises(og.ArgumentError, match=message):
        make()


def test_only_the_rate_can_change_once_a_step_is_compiled():
    trainer = og.Trainer(og.load(mlp()), optimizer=og.optim.SGD(0.1))
    trainer.optimizer.momentum = 0.5
    trainer.step(mlp_batch())
    trainer.optimizer.lr = 0
    assert trainer.step(mlp_batch()) == trainer.step(mlp_batch())
    with pytest.raises(og.ArgumentError, match="momentum"):
        trainer.optimizer.momentum = 0.9


def test_an_average_weighs_each_update_by_its_age():
    trainer, seen = og.Trainer(og.load(mlp()), optimizer=og.optim.SGD(1.0), average=0.8), []
    for step in range(6):
        trainer.step(mlp_batch(seed=step))
        seen.append(weights_of(trainer.model)["w1"])
    with trainer.averaged():
        expected = np.average(seen, 0, 0.8 ** np.arange(6)[::-1])
        assert_close(weights_of(trainer.model)["w1"], expected)
    assert_same_bits(weights_of(trainer.model)["w1"], seen[-1])


def embedder(rows=40):
    graph = """g (int64[n, 3] a, int64[n] b) => (float[n, 3] y) <int64[1] axes = {1}> {
        many = Gather(table, a)
        summed = ReduceSum<keepdims = 0>(many, axes)
        one = Gather(table, b)
        both = Mul(summed, one)
        y = MatMul(both, w)
    }"""
    return og.load(onnx_model(graph, table=normal(rows, 6), w=normal(6, 3)))


def look_ups(seed):
    ids = np.random.default_rng(seed).integers(-9, 9, (5, 4))
    return {"a": ids[:, :3].copy(), "b": ids[:, 3].copy(), "label": np.arange(5) % 3}


@pytest.mark.parametrize("rule", [og.optim.AdamW, og.optim.Adadelta])
def test_sparse_updates_touch_only_the_rows_that_were_looked_up(rule):
    trainers = [
        og.Trainer(embedder(), optimizer=rule(0.1, groups={"table": {"sparse": True}}), **options)
        for options in ({"clip_norm": 1}, {"clip_norm": 1, "average": 0.5})  # By rows, and whole.
    ]
    for step in range(6):
        batch, before = look_ups(step), weights_of(trainers[0].model)["table"]
        assert_close(*[x.step(batch) for x in trainers])
        moved = (weights_of(trainers[0].model)["table"] != before).any(1)
        assert set(np.flatnonzero(moved)) == {*batch["a"].ravel() % 40, *batch["b"] % 40}
    assert_close(*[weights_of(x.model) for x in trainers])


def test_a_sparse_step_holds_nothing_of_the_tables_size_and_fails_cleanly():
    trainer = og.Trainer(embedder(100_000), optimizer=og.optim.Adam(sparse=True))
    assert trainer.plan(look_ups(0)).peak_bytes < 100_000 * 6 * 4 / 2
    with pytest.raises(og.RangeError):
        trainer.step(look_ups(0) | {"label": np.arange(5)})
    assert_same_bits(weights_of(trainer.model), weights_of(embedder(100_000)))


@pytest.mark.parametrize("size", [1e-9, 1e3])
def test_gradients_that_float16_cannot_hold_are_scaled(size, monkeypatch):
    """Unscaled, the small ones would be zero; at the first scale, the large ones overflow."""
    monkeypatch.setattr("onnxgrad.train.scaling.CALM_STEPS", 1)  # So it grows into new overflows.

    def move(kind):
        graph = f"""g (float[n, 8] x) => (float[n, 3] y) {{
            a = Cast<to = {kind}>(x) b = Cast<to = {kind}>(w) c = MatMul(a, b) y = Cast<to = 1>(c)
        }}"""
        model = og.load(onnx_model(graph, w=normal(8, 3)))
        trainer = og.Trainer(
            model, lambda t: size * og.cross_entropy(t["y"], t["label"]), og.optim.SGD(0.5 / size)
        )
        for step in range(3):
            trainer.step(mlp_batch(seed=step))
        with pytest.raises(og.NonFiniteError, match="the loss is nan"):
            trainer.step(mlp_batch() | {"x": np.full((16, 8), np.nan, "f4")})
        assert trainer.optimizer.steps == 3
        return weights_of(model)["w"] - normal(8, 3)

    assert_close(move(10), move(1), 2e-3)


def test_an_optimizer_of_ones_own():
    class SignSGD(og.optim.Optimizer):
        def update(self, weight, gradient, rate, step):
            mean = self.state(weight, "mean")
            mean.assign(0.9 * mean + 0.1 * gradient)
            return weight - rate.astype(weight.dtype) * og.sign(mean)

    model = og.load(mlp())
    before = weights_of(model)
    og.Trainer(model, optimizer=SignSGD(0.1, groups={"w2": {"lr_scale": 2}})).step(mlp_batch())
    assert_close(
        [abs(x - before[name]).min() for name, x in weights_of(model).items()], [0.1, 0.1, 0.2, 0.1]
    )

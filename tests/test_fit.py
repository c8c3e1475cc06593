import json
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from networks import mlp, mlp_batch, weights_of
from resumable import fit, fitter
from support import assert_close, assert_same_bits

import onnxgrad as og

NOISE = mlp_batch(48) | {"label": np.random.default_rng(0).integers(0, 3, 48)}
NOISE["label"][:30] = mlp_batch(48)["label"][:30]
HELD_OUT = mlp_batch(100, seed=1)


def overfitting():
    return og.Trainer(og.load(mlp()), optimizer=og.optim.Adam(0.05))


@pytest.mark.parametrize("monitor", [None, "loss"])
def test_early_stopping_keeps_the_best_weights(monitor, tmp_path):
    def run(trainer, **options):
        return trainer.fit(NOISE, 200, 16, HELD_OUT, patience=4, monitor=monitor, **options)

    history = run(trainer := overfitting(), checkpoint_dir=tmp_path)
    scores = [-x["validation_loss"] if monitor else x["validation_accuracy"] for x in history]
    assert history.best is history[-5] and scores[-5] == max(scores)
    assert trainer.evaluate(HELD_OUT, 16)["loss"] == history.best["validation_loss"]
    again = overfitting()
    assert run(again, checkpoint_dir=tmp_path) == history
    assert_same_bits(weights_of(again.model), weights_of(trainer.model))
    run(last := overfitting(), keep_best=False)
    assert last.evaluate(HELD_OUT, 16)["loss"] == history[-1]["validation_loss"]


def test_averaged_weights_are_validated_and_delivered_without_steering_the_run():
    plain, _ = fit(fitter(average=None), validation=HELD_OUT)
    history, weights = fit(trainer := fitter(), validation=HELD_OUT, keep_best=False)
    assert [x["loss"] for x in history] == [x["loss"] for x in plain]
    assert history[-1]["validation_loss"] != plain[-1]["validation_loss"]
    assert trainer.evaluate(HELD_OUT, 16)["loss"] == history[-1]["validation_loss"]
    with trainer.averaged():
        assert_same_bits(weights_of(trainer.model), weights)


def test_each_fit_runs_the_whole_of_a_schedule_that_has_no_length():
    trainer = og.Trainer(og.load(mlp()), optimizer=og.optim.SGD(og.optim.Linear(0.6, warmup=0.25)))
    for _ in range(2):
        events = trainer.fit(mlp_batch(64), 2, 16).events
        rates = [x["lr"] for x in events if x["event"] == "step"]
        assert_close(rates, [0, 0.3, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1])
    with pytest.raises(og.ArgumentError, match="needs steps="):
        trainer.step(mlp_batch())


def test_a_stream_of_unknown_length_trains_as_its_list_does_and_resumes(tmp_path):
    batches = [mlp_batch(5 + n, seed=n) for n in range(5)]

    def stream(stop=None):
        for n, batch in enumerate(batches):
            if n == stop:
                raise KeyboardInterrupt
            yield batch

    listed, stopped, resumed = (og.Trainer(og.load(mlp(ratio=0.1)), accumulate=2) for _ in range(3))
    history = listed.fit(batches, 2)
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(stream(stop=3), 2, checkpoint_dir=tmp_path)
    assert resumed.fit(stream, 2, checkpoint_dir=tmp_path) == history
    assert_same_bits(weights_of(resumed.model), weights_of(listed.model))
    assert resumed.optimizer.steps == 6


def test_the_log_and_the_curve_show_the_history(tmp_path):
    history, _ = fit(fitter(), log=tmp_path / "log", curve=tmp_path / "curve.svg")
    events = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    epochs = [x for x in events if x["event"] == "epoch"]
    assert [{name: x[name] for name in history[0]} for x in epochs] == history
    assert [x["step"] for x in events if x["event"] == "step"] == list(range(1, 43))
    picture = ElementTree.parse(tmp_path / "curve.svg")
    lines = [x.get("points").split() for x in picture.iterfind("{*}polyline")]
    assert list(map(len, lines)) == [42, 6, 6]
    heights = [float(point.split(",")[1]) for point in lines[2]]
    assert np.corrcoef(heights, [x["validation_loss"] for x in history])[0, 1] < -0.9999


def test_progress_shows_a_path_as_it_is(tmp_path, capsys):
    for _ in range(2):
        fit(fitter(), tmp_path / "[red]:smile:", epochs=1, progress=True)
    shown = capsys.readouterr().err
    assert "epoch 1  loss" in shown and "[red]:smile:/checkpoint.safetensors is the end" in shown


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"validation": None, "patience": 2}, og.ArgumentError, "need validation data"),
        ({"validation": 1.5}, og.ArgumentError, "between 0 and 1"),
        ({"validation": {"x": NOISE["x"]}}, og.InputError, "target"),
        ({"monitor": "f1"}, og.ArgumentError, "no result 'f1'"),
        ({"checkpoint_every": 5}, og.ArgumentError, "needs a checkpoint_dir"),
        ({"folder": __file__}, og.FileError, "cannot write"),
        ({"log": "no/such/log"}, og.FileError, "there is no folder"),
        ({"curve": "no/such/curve.svg"}, og.FileError, "there is no folder"),
        ({"curve": "curve.png"}, og.ArgumentError, "must end in .svg"),
        ({"tensorboard": "runs"}, og.Error, r"pip install .onnxgrad\[tensorboard\]"),
        ({"data": [], "validation": None}, og.InputError, "no batches"),
    ],
)
def test_faults_show_before_any_training(options, error, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.summary", None)
    with pytest.raises(error, match=message):
        fit(trainer := fitter(), **options)
    assert trainer.optimizer.steps == 0

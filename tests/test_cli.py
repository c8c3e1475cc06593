import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from networks import inputs_of, judge, mlp, mlp_batch, onnx_model, transformer
from support import assert_close

from onnxgrad.cli import main

ROOT = Path(__file__).parent.parent


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with a model and data. Gives the status and all output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)
    Path("model.onnx").write_bytes(mlp().SerializeToString())
    np.savez("train.npz", **mlp_batch(500))
    np.savez_compressed("test.npz", **mlp_batch(70, seed=1))

    def run(line):
        monkeypatch.setattr("sys.argv", ["onnxgrad", *line.split()])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, "".join(capsys.readouterr())

    return run


def test_train_then_run(command):
    status, output = command(
        "train model.onnx train.npz -o tuned.onnx --epochs 9 --lr 0.02 --validation test.npz"
    )
    assert status == 0 and "144/144" in output and "validation_accuracy" in output
    test = mlp_batch(70, seed=1)
    expected = judge("tuned.onnx", inputs_of(test))
    assert (expected["logits"].argmax(1) == test["label"]).mean() > 0.85
    for options in ("", "--batch-size 32"):
        assert command(f"run tuned.onnx test.npz -o out.npz {options}")[0] == 0
        assert_close(dict(np.load("out.npz")), expected)


def test_float_targets_train_by_mse(command):
    x = mlp_batch(64)["x"]
    np.savez("real.npz", x=x.astype(float), y=x[:, :3], note=np.zeros(3))
    status, output = command("train model.onnx real.npz -o tuned.onnx --target y --train w*")
    assert status == 0 and "2 tensors: mse against 'y'" in output and "'note'" in output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train none.onnx train.npz -o out", "cannot read none.onnx"),
        ("train train.npz train.npz -o out", "train.npz is not an ONNX"),
        ("train model.onnx model.onnx -o out", "not a whole .npz"),
        ("train model.onnx train.npz -o none/out", "no folder none"),
        ("train model.onnx train.npz -o train.npz", "would overwrite train.npz"),
        ("train model.onnx train.npz -o out --target lable", "no array 'lable'.*'label'"),
        ("train model.onnx train.npz -o out --loss hinge", "no loss 'hinge'"),
        ("train model.onnx train.npz -o out --batch-size 0", "batch_size"),
        ("train model.onnx train.npz -o out --lr -1", "learning rate"),
        ("train model.onnx labels.npz -o out", "'label', the label 7"),
        ("train model.onnx uneven.npz -o out", "'x' has 5, 'label' has 4"),
        (
            "train model.onnx pickled.npz -o out",
            "'x.npy' in pickled.npz is not an array of numbers",
        ),
        ("run model.onnx unnamed.npz -o out", "'x' is missing.*'arr_0'"),
        ("run model.onnx test.npz -o model.onnx", "would overwrite"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(command, line, message):
    x = mlp_batch(5)["x"]
    np.savez("labels.npz", x=x, label=np.full(5, 7))
    np.savez("uneven.npz", x=x, label=np.zeros(4, int))
    np.savez("pickled.npz", x=np.array([{}]))
    np.savez("unnamed.npz", x)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, output = command(line)
    assert status == 1 and re.search(f"error: .*{message}", output.splitlines()[-1])
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("options", ["", "train.npz", "test.npz --inference"])
def test_profile(command, options):
    files = "--trace t.json --arena a.svg --plan p.txt --graph g.dot --after fuse"
    status, output = command(f"profile model.onnx {options} {files}")
    assert status == 0 and "GFLOP/s" in output and "the Gemm node 'z'" in output
    assert [Path(name).read_text()[:4] for name in files.split()[1:8:2]] == [
        '{"tr',
        "<svg",
        "<pla",
        "digr",
    ]


def test_demo_reaches_95_percent_and_onnxruntime_agrees(command):
    status, output = command("demo --folder demo")
    before, after = map(float, re.findall(r"accuracy ([\d.]+)%", output))
    assert status == 0 and before < 30 and after >= 95
    answers = judge("demo/tuned.onnx", inputs_of(np.load("demo/test.npz")))
    assert_close(answers, dict(np.load("demo/answers.npz")), 1e-4)


def test_a_built_wheel_trains_outside_the_checkout(command, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-index",
            "--target",
            "site",
            wheel,
        ],
        check=True,
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = subprocess.check_output(
        [sys.executable, "-c", "import onnxgrad; print(onnxgrad)"], env=environment, text=True
    )
    assert str(tmp_path) in where
    subprocess.run(
        ["site/bin/onnxgrad", "train", "model.onnx", "train.npz", "-o", "tuned.onnx"],
        env=environment,
        check=True,
    )
    assert judge("tuned.onnx", inputs_of(mlp_batch()))["logits"].shape == (16, 3)


def test_inspect_fits_a_screen_and_lists_blockers_with_their_remedy(command):
    Path("bert.onnx").write_bytes(transformer(12).SerializeToString())
    status, output = command("inspect bert.onnx")
    assert status == 0 and len(output.splitlines()) <= 24
    assert all(x in output for x in ("ids  int64[batch, length]", "a plain number", "No blockers"))
    graph = "g (float[n, 2] x) => (float[n, 2] y) { [odd] z = Twist(x) y = MatMul(z, w) }"
    Path("odd.onnx").write_bytes(onnx_model(graph, w=np.eye(2, dtype="f4")).SerializeToString())
    status, output = command("inspect odd.onnx")
    assert status == 1 and "4 weights" in output and "Twist (opset 17): 'odd'; define it" in output


def test_check_passes_a_model_and_catches_a_wrong_gradient(command, monkeypatch):
    for data in ("", "test.npz"):
        status, output = command(f"check model.onnx {data}")
        assert status == 0 and output.count("ok  ") == 6
    monkeypatch.setattr("onnxgrad.ops.Sigmoid.vjp", lambda self, dy, y, x: (dy * y,))
    status, output = command("check model.onnx")
    assert status == 1 and re.search("FAILED.*'w1'", output) and re.search("ok .*'w2'", output)


def test_the_custom_op_example():
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "custom_op.py"], text=True
    )
    assert "[0.5 2. ]" in output


def test_the_list_of_operators_is_up_to_date():
    page = subprocess.check_output([sys.executable, ROOT / "tools" / "operators.py"], text=True)
    assert "| Sigmoid | 1 | yes | compiled |" in page

    def rows(text):  # What is not supported depends on the installed version of onnx.
        return [line for line in text.splitlines() if line.startswith("|")]

    assert rows(page) == rows((ROOT / "docs" / "operators.md").read_text())


def test_no_command_writes_over_the_models_external_data(command):
    onnx.save(mlp(), "x.onnx", save_as_external_data=True, location="weights", size_threshold=50)
    for line in ("run x.onnx test.npz -o", "train x.onnx test.npz -o", "profile x.onnx --trace"):
        status, output = command(f"{line} weights")
        assert status == 1 and "would overwrite" in output

"""That the speed does not come from computing something else."""

from benchmarks import jobs
from benchmarks.run import once
from benchmarks.worker import Failure
from benchmarks.workloads import TUNED


def gradients(run):
    """A ReLU that rounds to the other side moves every earlier gradient, in any float32 engine."""
    title = "Relative error of the worst float32 gradient against float64 (goal: 1e-4)"
    for workload in run.workloads(TUNED):
        run.prepare(workload)
        errors = once("gradients.errors", workload, run.folder)
        run.add(title, {"Workload": workload.name, **errors, "Met": errors["onnxgrad"] <= 1e-4})


def fashion(run):
    title = "Fashion-MNIST: test accuracy after two epochs, and their time"
    workload, data = TUNED["cnn"], run.options.fashion_mnist.resolve()
    run.prepare(workload)
    for precision in ("float32", "bfloat16"):
        row, notes = {"Precision": precision}, []
        for engine in ("onnxgrad", *run.peers("torch")):
            arguments = (engine, workload, run.folder, precision, data)
            try:
                with run.worker(engine) as worker:
                    right, seconds = worker.call(jobs.call, "fashion.train", *arguments)
                row |= {f"{engine}, %": 100 * right, f"{engine}, s": seconds}
            except Failure as failure:
                row |= {f"{engine}, %": "cannot run", f"{engine}, s": None}
                notes.append(f"{precision}, {engine}: {str(failure).splitlines()[-1]}")
                run.faults += notes[-1:] * (engine == "onnxgrad")
        run.add(title, row, notes, drawn=False)

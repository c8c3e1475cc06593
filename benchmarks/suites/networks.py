"""BERT written with og.nn, beside PyTorch's export of it loaded from ONNX."""

import statistics
from dataclasses import replace

from benchmarks.race import ROUNDS, TURN
from benchmarks.report import verdict
from benchmarks.run import once
from benchmarks.timing import median_seconds


def networks(run):
    minilm = run.workload("minilm")
    small = replace(minilm, shape=(16, 32), widths=(4, 32, 512), vocabulary=1000)
    for name, workload in {"small transformer": small, "minilm": minilm}.items():
        run.prepare(workload)
        losses, (written, loaded) = once("suites.networks.measure", workload, run.folder)
        if max(abs(a - b) for a, b in losses) > 1e-3:
            run.faults.append(f"{name}: the losses of og.nn and of the file are {losses}")
        row = {"Workload": name, "og.nn": written * 1e3, "Loaded": loaded * 1e3}
        run.add(
            "A module beside the same model loaded: ms a step",
            row | verdict(loaded / written, None),
        )


def measure(workload, folder):
    """The first losses of both without dropout, and their times with it."""
    from benchmarks.engines import modules, ours

    def steps(workload):
        return [x.training(workload, folder) for x in (modules, ours)]

    batch, twins = workload.batch(), steps(workload.without_dropout())
    losses = [[step(batch) for step in twins] for _ in range(3)]
    times = {step: [] for step in steps(workload)}
    for _ in range(1 + 2 * ROUNDS):  # The first round compiles.
        for step, own in times.items():
            own.append(median_seconds(lambda step=step: step(batch), TURN))
    return losses, [statistics.median(own[1:]) for own in times.values()]

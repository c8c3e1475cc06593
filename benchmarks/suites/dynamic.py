"""Training on graphs that are new at every step, the building of them included."""

import dataclasses
import statistics
import time
from contextlib import ExitStack

import numpy as np

from benchmarks.dynamic.tasks import TASKS, Job
from benchmarks.race import ROUNDS, Entrant, running
from benchmarks.report import verdict

MODULES = {"onnxgrad": "ours", "dynet": "dynet_batched", "torch": "pytorch"}
STEPS = 8


def dynamic(run):
    title = "Graphs that change: ms a training step, and the speed-up over auto-batched DyNet"
    for name, (task, goal) in TASKS.items():
        task = type(task)(*run.sizes(dataclasses.astuple(task), name))
        entrants = [Entrant(engine) for engine in ("onnxgrad", *run.peers("dynet", "torch"))]
        _race(run, entrants, task)
        cells = {x.engine: x.fault or statistics.median(x.times[1:]) * 1e3 for x in entrants}
        ours, rival = cells["onnxgrad"], cells.get("dynet")
        ratio = rival / ours if isinstance(ours, float) and isinstance(rival, float) else None
        notes = [f"{name}, {x.engine}: {x.reason}" for x in entrants if x.fault]
        run.faults += (
            notes
            if any(x.fault == "wrong" or x is entrants[0] for x in entrants if x.fault)
            else []
        )
        run.add(title, {"Workload": name, **cells, **verdict(ratio, goal)}, notes)


def _race(run, entrants, task):
    """In turns, on the same batches. The first turn warms up, and its losses must agree."""
    with ExitStack() as stack:
        for entrant in entrants:
            with entrant.trying():
                entrant.worker = stack.enter_context(run.worker(entrant.engine))
                entrant.worker.call(Job, MODULES[entrant.engine], task)
        first = {}
        for _ in range(1 + ROUNDS):
            for entrant in running(entrants):
                time.sleep(0.05)  # The last one's threads stop spinning.
                with entrant.trying():
                    losses, seconds = entrant.worker.call("steps", STEPS)
                    entrant.times.append(seconds)
                    first.setdefault(entrant.engine, losses)
        for entrant in running(entrants):
            own, ours = first[entrant.engine], next(iter(first.values()))
            if not np.allclose(own, ours, rtol=2e-4):
                entrant.fault, entrant.reason = "wrong", f"its losses are {own}, not {ours}"

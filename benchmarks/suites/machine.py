"""What the machine can do, and how onnxgrad shares it."""

import os
import subprocess
import sys
from contextlib import contextmanager

from benchmarks import jobs
from benchmarks.race import Entrant, race, ready
from benchmarks.run import once


def peaks(run):
    rates = {f"{x}, GFLOP/s": once("peaks.flops", x) for x in ("float32", "bfloat16")}
    rates |= {f"Memory, {name}, GB/s": x for name, x in once("peaks.bandwidths").items()}
    for name, rate in rates.items():
        run.add("Peaks", {"Work": name, "Rate": rate and rate / 1e9}, drawn=False)


@contextmanager
def _two_cores():
    """For the processes that start within it. Given more, a busy one would be in nobody's way."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@contextmanager
def _busy_process():
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with subprocess.Popen([sys.executable, "-c", spin]) as process:
        try:
            yield
        finally:
            process.kill()


def threads(run):
    title = "Two threads' speed-up over one (goals: 1.8 alone, 0.91 beside a busy process)"
    for workload in run.workloads(["cnn", "resnet18", "lstm", "minilm"]):
        expected = run.prepare(workload)["expected"]["training"]
        one, two = both = [Entrant("onnxgrad", {"threads": count}) for count in (1, 2)]
        with _two_cores(), ready(run, both, jobs.Training, workload, run.folder, expected):
            if reason := one.reason or two.reason:
                run.faults.append(f"{workload.name}, threads: {reason}")
                continue
            race(both)
            row = {"One, ms": one.seconds * 1e3, "Two, ms": two.seconds * 1e3}
            row["Alone"] = one.seconds / two.seconds
            with _busy_process():
                race(both)
            row["Beside a busy process"] = one.seconds / two.seconds
            row["CPU when idle, %"] = round(100 * two.worker.call("idle_share"), 1)
        run.add(title, {"Workload": workload.name, **row})

"""Data-parallel training: two ranks beside PyTorch's, and an estimate for many hosts."""

import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.jobs import loss_fault
from benchmarks.run import NO_TELEMETRY, PEER_SETTINGS
from benchmarks.worker import Failure

ROOT = Path(__file__).parents[2]
MPIEXEC = Path(sys.executable).with_name("mpiexec")
#: Gigabits a second, and the seconds that a message takes however short it is.
NETWORKS = {1: 100e-6, 10: 30e-6, 100: 3e-6}


def _job(run, engine, workload, count, gigabits=None, **options):
    """What rank 0 finds. With `gigabits`, the ranks have a network namespace each."""
    expected = run.prepare(workload)["expected"]["training"]
    before = [ROOT / "tools/two_hosts.sh", MPIEXEC] if gigabits else [MPIEXEC, "-bind-to", "core"]
    with tempfile.TemporaryDirectory() as folder:
        task = Path(folder, "task")
        task.write_bytes(pickle.dumps((engine, workload, run.folder, options)))
        settings = {"RENDEZVOUS": f"{folder}/store", "GLOO_SOCKET_IFNAME": "lo"}
        settings |= {"RATE": f"{gigabits}gbit", "MPIEXEC_TIMEOUT": "600"}
        settings |= NO_TELEMETRY | PEER_SETTINGS if engine == "torch" else {}
        done = subprocess.run(
            [*before, "-n", str(count), sys.executable, "-m", "benchmarks.rank", task],
            cwd=ROOT,
            env=os.environ | settings,
            capture_output=True,
            text=True,
        )
    if done.returncode:
        raise Failure(done.stdout + done.stderr)
    found = json.loads(done.stdout.splitlines()[0])
    if reason := loss_fault(found["losses"], expected):
        raise Failure(f"{engine} on {count} ranks: {reason}")
    return found


def _with_batch(workload, size):
    return replace(workload, shape=(size, *workload.shape[1:]))


def ranks(run):
    title = "Two ranks of one thread, in ms (goals: a gain of 1.7, and the margin of one rank)"
    for usual in run.workloads(["minilm"]):
        even = usual.shape[0] // 2 * 2
        for workload in (_with_batch(usual, even), _with_batch(usual, 2 * even)):
            row, times = {"Workload": f"{workload.name}, batch {workload.shape[0]}"}, {}
            for engine in ["onnxgrad", *run.peers("torch")]:
                one, two = times[engine] = [
                    _job(run, engine, workload, n)["seconds"] for n in (1, 2)
                ]
                row |= {f"{engine}, 1": one * 1e3, f"{engine}, 2": two * 1e3}
                row[f"{engine}'s gain"] = one / two
            for place in range(2) if "torch" in times else ():
                row[f"Margin, {place + 1}"] = times["torch"][place] / times["onnxgrad"][place]
            run.add(title, row)


def estimate(alone, traffic, table_bytes, count, gigabits):
    """A step's seconds on `count` hosts, each with a batch that takes `alone` by itself."""
    latency = 2 * math.ceil(math.log2(count)) * NETWORKS[gigabits]

    def summing(sizes):
        return sum(
            latency + 2 * (count - 1) / count * size * 8 / (gigabits * 1e9) for size in sizes
        )

    # The rows were measured on two ranks. Once they are half of the table, all of it travels.
    rows, *others = sorted(traffic["late"], reverse=True)
    rows = rows * count / 2 if rows * count <= table_bytes else table_bytes
    unhidden = max(summing(traffic["early"]) - traffic["window"], 0)
    return alone + unhidden + summing([rows, *others]) + traffic["sums"] * latency


def hosts(run):
    workload = run.workload("minilm")
    double = _with_batch(workload, 2 * workload.shape[0])
    alone = _job(run, "onnxgrad", workload, 1)["seconds"]
    traffic = _job(run, "onnxgrad", double, 2, shard_optimizer=False)["traffic"]
    table = 4 * workload.vocabulary * workload.widths[0] * workload.widths[1]
    facts = {"A step alone, ms": alone * 1e3, "The window, ms": traffic["window"] * 1e3}
    for name in ("early", "late"):
        facts[f"Sent {name}, MB"] = sum(traffic[name]) / 1e6
        facts[f"Messages sent {name}"] = len(traffic[name])
    for name, figure in (facts | {"Short sums": traffic["sums"]}).items():
        run.add("What the estimate starts from", {"Measured": name, "Figure": figure})
    for count in (2, 4, 8, 16, 32, 64):
        times = {x: estimate(alone, traffic, table, count, x) for x in NETWORKS}
        gains = {f"{x} Gbit/s": count * alone / time for x, time in times.items()}
        run.add(
            "Estimated examples a second, as a multiple of one host's", {"Hosts": count, **gains}
        )
    for gigabits in (1, 10):
        row = {"Link, Gbit/s": gigabits}
        row["Estimated"] = estimate(alone, traffic, table, 2, gigabits) * 1e3
        row["Measured"] = _job(run, "onnxgrad", double, 2, gigabits)["seconds"] * 1e3
        run.add("A step across two network namespaces, in ms", row)

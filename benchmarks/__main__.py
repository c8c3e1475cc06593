"""Times onnxgrad beside its peers, each in its own process, and prints Markdown tables."""

import argparse
import compileall
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import cache

import numpy as np

from benchmarks import families
from benchmarks.workloads import WORKLOADS

#: What spares the peers page faults and migrations. onnxgrad runs without.
PEER_SETTINGS = {
    "OMP_PROC_BIND": "true",
    "MALLOC_MMAP_THRESHOLD_": str(4 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
}
FOLDER = tempfile.TemporaryDirectory(prefix="onnxgrad-benchmarks-")


def job(*arguments, engine="onnxgrad", **environment):
    settings = os.environ | ({} if engine == "onnxgrad" else PEER_SETTINGS) | environment
    name, *rest = map(str, arguments)
    command = [sys.executable, "-m", "benchmarks.jobs", name, FOLDER.name, *rest]
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


@cache
def exported(name):
    job("export", name)
    return name


def table(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    shown = [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("| " + " | ".join(shown) + " |", flush=True)


def timed_row(name, results):
    ours, *peers = [result["seconds"] for result in results]
    row(name, *[seconds * 1e3 for seconds in (ours, *peers)], f"{min(peers) / ours:.2f}x")


def steps(names, peers):
    engines = ["onnxgrad", *[peer for peer in peers if peer != "jax"]]
    table("Training step, ms", "Workload", *engines, "Speed-up")
    for name in names:
        results = [job("step", exported(name), engine, engine=engine) for engine in engines]
        for result in results[1:]:
            np.testing.assert_allclose(results[0]["losses"], result["losses"], 2e-3, err_msg=name)
        timed_row(name, results)


def chain(names, peers):
    engines = ["onnxgrad", *peers]
    table("Sigmoid, dropout and shrink, forward and backward, ms", "Size", *engines, "Speed-up")
    timed_row("4M", [job("chain", engine, engine=engine) for engine in engines])


def start(names, peers):
    # As pip does for the peers, and for onnxgrad unless it is installed in editable mode.
    compileall.compile_dir(os.path.dirname(importlib.util.find_spec("onnxgrad").origin), quiet=1)
    runs = {"onnxgrad, cold": "onnxgrad", "onnxgrad, warm": "onnxgrad"}
    runs |= {peer.replace("compile", "compile, cold"): peer for peer in peers if peer != "jax"}
    table("Launch to first step, s; peak resident memory, MB", "Workload", *runs)
    for name in [name for name in names if name in ("resnet18", "minilm")]:
        caches = dict.fromkeys(
            ["ONNXGRAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], tempfile.mkdtemp(dir=FOLDER.name)
        )
        # No peer settings: they trade memory for speed.
        results = [
            job("start", exported(name), engine, time.time(), **caches) for engine in runs.values()
        ]
        row(name, *[f"{x['seconds']:.2f} s, {x['bytes'] / 1e6:.0f} MB" for x in results])


def lengths(names, peers):
    ratios = job("new_length", exported("minilm"))
    table("First step at a new length, in steady steps", "Workload", *ratios)
    row("minilm", *ratios.values())


def memory(names, peers):
    result = job("limited", exported("deep-transformer"), 0.35)
    table("Recomputation", "Limit", "peak_bytes, MB", "Step, ms", "Same bits")
    for limit, size, seconds in zip(
        ["none", "35%"], result["bytes"], result["seconds"], strict=True
    ):
        row(limit, size / 1e6, seconds * 1e3, result["same bits"])


def planning(names, peers):
    table("Planning", "Nodes", "Seconds", "Microseconds a node")
    for result in (job("planning", layers) for layers in (125, 250, 500, 1000, 1500)):
        row(result["nodes"], result["seconds"], result["seconds"] / result["nodes"] * 1e6)


def operators(names, peers):
    """A backward time includes the forward work that the gradient needs."""
    ours, *others = [job("operators", x, *options.families, engine=x) for x in families.ENGINES]
    columns = [f"{size}, {way}" for size in ("small", "large") for way in ("forward", "backward")]
    table("Operators: microseconds, and the speed-up over the faster peer", "Family", *columns)
    for name in options.families:
        cells = []
        for key in (f"{name}, {column}" for column in columns):
            mine, rivals = ours[key], [results[key] for results in others if key in results]
            for rival in rivals:
                errors = [abs(mine[x] - rival[x]) for x in ("norm", "along")]
                assert max(errors) < 1e-3 * rival["norm"], (key, mine, rival)
            ratio = min(rival["seconds"] for rival in rivals) / mine["seconds"]
            cells.append(f"{mine['seconds'] * 1e6:.0f} ({ratio:.2f}x)")
        row(name, *cells)


SUITES = {
    suite.__name__: suite for suite in (steps, chain, start, lengths, memory, planning, operators)
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:6])
PEERS = ["torch", "torch.compile", "jax"]
parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
parser.add_argument("--families", nargs="+", choices=families.FAMILIES, default=families.FAMILIES)
options = parser.parse_args()
for suite in options.suites:
    SUITES[suite](options.workloads, options.peers)

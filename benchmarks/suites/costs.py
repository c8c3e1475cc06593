"""The costs around the steady step: starting, planning and memory."""

import compileall
import importlib.util
import os
import tempfile
import time

from benchmarks.report import verdict
from benchmarks.run import once


def start(run):
    # As pip does for the peers, and for onnxgrad unless it is installed in editable mode.
    compileall.compile_dir(os.path.dirname(importlib.util.find_spec("onnxgrad").origin), quiet=1)
    usual = ["resnet18", "minilm"]
    for workload in run.workloads(usual):
        run.prepare(workload)
        with tempfile.TemporaryDirectory() as empty:
            # No peer settings: they trade memory for speed.
            caches = dict.fromkeys(["ONNXGRAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], empty)
            engines = {"cold": "onnxgrad", "warm": "onnxgrad"}
            engines |= {peer: peer for peer in run.peers("torch", "torch.compile")}
            results = {
                name: once("jobs.start", engine, workload, run.folder, time.time(), **caches)
                for name, engine in engines.items()
            }
        for name, ours, peer, key, unit, goal in (
            ("empty cache, s", "cold", "torch.compile", "seconds", 1, 10),
            ("warm cache, s", "warm", "torch", "seconds", 1, 2),
            ("peak memory, MB", "warm", "torch", "bytes", 1e6, 1 / 0.6),
        ):
            mine, theirs = (results[x][key] / unit if x in results else None for x in (ours, peer))
            row = {"Workload": f"{workload.name}, {name}", "onnxgrad": mine, "Peer": peer}
            row |= {"Peer's": theirs, **verdict(theirs and theirs / mine, goal)}
            run.add("Launch to first step, and resident memory", row)


def lengths(run):
    workload = run.workload("minilm")
    run.prepare(workload)
    new = [x for x in run.sizes((61, 48, 77, 90, 33), "lengths") if x != workload.shape[1]]
    ratios = once("jobs.new_lengths", workload, run.folder, list(dict.fromkeys(new)))
    title = "First step at a new length, in steady steps (goal: at most 2)"
    run.add(title, {"Workload": workload.name, **ratios})


def memory(run):
    workload = run.workload("deep-transformer")
    run.prepare(workload)
    result = once("jobs.limited", workload, run.folder, 0.35)
    for limit, size, seconds in zip(
        ["none", "35%"], result["bytes"], result["seconds"], strict=True
    ):
        row = {"Limit": limit, "peak_bytes, MB": size / 1e6, "Step, ms": seconds * 1e3}
        run.add("Recomputation", row | {"Same bits": result["same bits"]})


def planning(run):
    for layers in (125, 500, 1500):
        nodes, seconds = once("jobs.planning", layers)
        row = {"Nodes": nodes, "Seconds": seconds, "Microseconds a node": seconds / nodes * 1e6}
        run.add("Planning", row, drawn=False)

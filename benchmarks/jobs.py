"""One measurement, in a process of its own: `python -m benchmarks.jobs JOB ARGUMENTS...`."""

import json
import resource
import statistics
import sys
import time
from dataclasses import replace

import numpy as np

from benchmarks import engines, families, workloads
from benchmarks.workloads import WORKLOADS

SECONDS, CHECKED_STEPS, DROPOUT = 3.0, 3, True


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_seconds(call):
    for _ in range(3):
        call()
    times, end = [], time.perf_counter() + SECONDS
    while time.perf_counter() < end or len(times) < 7:
        times.append(seconds_of(call))
    return statistics.median(times)


def export(folder, name):
    import torch

    from benchmarks import models

    workload = WORKLOADS[name]
    for dropout in (0, DROPOUT):
        example = torch.from_numpy(workload.batch()["x"][:2])
        path = engines.model_path(folder, workload, dropout)
        models.export(
            models.build(workload if dropout else workload.without_dropout()), example, path
        )


def step(folder, name, engine):
    """Engines draw different masks, so the losses that are compared come from a twin with none."""
    workload, batch = WORKLOADS[name], WORKLOADS[name].batch()
    twin = engines.training_step(engine, folder, workload, 0)
    losses = [twin(batch) for _ in range(CHECKED_STEPS)]
    del twin
    take = engines.training_step(engine, folder, workload, DROPOUT)
    return {"seconds": median_seconds(lambda: take(batch)), "losses": losses}


def start(folder, name, engine, launched):
    """From the launch of this process to the end of its first step; then its memory at the peak."""
    workload, batch = WORKLOADS[name], WORKLOADS[name].batch()
    take = engines.training_step(engine, folder, workload, DROPOUT)
    take(batch)
    seconds = time.time() - float(launched)
    for _ in range(5):
        take(batch)
    return {"seconds": seconds, "bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}


def new_length(folder, name):
    """The first step at each new length, in units of the later steps at that length."""
    workload = WORKLOADS[name]
    take, ratios = engines.training_step("onnxgrad", folder, workload, DROPOUT), {}
    take(workload.batch())
    for length in (61, 48, 77, 90, 33):
        batch = replace(workload, shape=(workload.shape[0], length)).batch()
        first, *later = [seconds_of(lambda batch=batch: take(batch)) for _ in range(6)]
        ratios[length] = first / statistics.median(later)
    return ratios


def limited(folder, name, share):
    workload, batch = WORKLOADS[name], WORKLOADS[name].batch()
    free = engines.onnxgrad_trainer(folder, workload, DROPOUT)
    limit = int(float(share) * free.plan(batch).peak_bytes)
    tight = engines.onnxgrad_trainer(folder, workload, DROPOUT, memory_limit=limit)
    times = [[seconds_of(lambda x=x: x.step(batch)) for x in (free, tight)] for _ in range(10)]
    pairs = zip(free.parameters.values(), tight.parameters.values(), strict=True)
    return {
        "bytes": [x.plan(batch).peak_bytes for x in (free, tight)],
        "seconds": np.median(times, 0).tolist(),
        "same bits": all(a.numpy().tobytes() == b.numpy().tobytes() for a, b in pairs),
    }


def planning(folder, layers):
    """From a traced graph to its plan: every pass, and the arena's layout."""
    import onnxgrad as og
    from onnxgrad.runtime import Function

    def loss(weights, x):
        for weight in weights:
            x = og.layer_norm(og.gelu(x @ weight) + x)
        return x.sum()

    arrays = {str(number): np.ones((64, 64), "f4") for number in range(int(layers) + 1)}
    function = Function(lambda t: og.grad(loss)([*t.values()][1:], t["0"]), og.Engine(), {}, dict)
    nodes = len(function.graph(arrays).nodes)
    return {"nodes": nodes, "seconds": seconds_of(lambda: function.plan(arrays))}


def operators(folder, engine, *names):
    return families.measure(engine, names)


def chain(folder, engine):
    x, dy = workloads.chain_arrays()
    both = engines.chain(engine, x, dy)
    y, dx = both()
    sigmoid, scale = 1 / (1 + np.exp(-x.astype(float))), 1 / (1 - workloads.CHAIN_RATIO)
    kept = y != 0
    np.testing.assert_allclose(y[kept], (sigmoid * scale - workloads.CHAIN_BIAS)[kept], 1e-5)
    np.testing.assert_allclose(dx, kept * dy * scale * sigmoid * (1 - sigmoid), atol=1e-5)
    rate = kept.sum() / (sigmoid * scale > workloads.CHAIN_LAMBD).sum()
    np.testing.assert_allclose(rate, 1 - workloads.CHAIN_RATIO, atol=2e-3)
    return {"seconds": median_seconds(both)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

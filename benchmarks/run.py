"""What the suites of one run share: its options, its prepared workloads, and its results."""

import hashlib
import json
import sys
from pathlib import Path

from benchmarks import jobs, report
from benchmarks.worker import Worker
from benchmarks.workloads import WORKLOADS, crossed, odd_sizes

#: What spares the peers page faults and migrations. onnxgrad runs without.
PEER_SETTINGS = {
    "OMP_PROC_BIND": "true",
    "MALLOC_MMAP_THRESHOLD_": str(4 << 30),
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
}
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


def once(name, *arguments, **environment):
    """The result of a function of this package, from a process of its own."""
    with Worker(**NO_TELEMETRY, **environment) as worker:
        return worker.call(jobs.call, name, *arguments)


class Run:
    def __init__(self, options):
        self.options, self.folder = options, options.folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.output = options.output or self.folder / "results.json"
        self.tables = {}
        self.faults = []  #: Where onnxgrad failed, or was wrong.

    def peers(self, *able):
        return [peer for peer in able if peer in self.options.peers]

    def sizes(self, sizes, name):
        seed = self.options.seed
        return sizes if seed is None else odd_sizes(sizes, seed, name)

    def workload(self, name):
        seed = self.options.seed
        return WORKLOADS[name] if seed is None else WORKLOADS[name].drawn(seed)

    def workloads(self, usual, among=WORKLOADS):
        """Those that were asked for, or else the suite's usual ones."""
        return [self.workload(name) for name in self.options.workloads or usual if name in among]

    def prepare(self, workload):
        """Exports it, unless that is done. Returns PyTorch's results and the count of FLOPs."""
        sources = ("models.py", "originals.py", "workloads.py")
        source = b"".join(Path(__file__).with_name(name).read_bytes() for name in sources)
        digest = hashlib.sha256(source).hexdigest()
        path = self.folder / f"{workload.name}-{crossed(workload.shape + workload.widths)}.json"
        exports = [x.path(self.folder) for x in (workload, workload.without_dropout())]
        files = [path, workload.path(self.folder, training=False), *exports]
        facts = json.loads(path.read_text()) if all(map(Path.exists, files)) else {}
        if facts.get("digest") != digest:
            facts = once("originals.prepare", workload, self.folder) | {"digest": digest}
            path.write_text(json.dumps(facts))
        return facts

    def worker(self, engine, **environment):
        if engine == "onnxgrad":
            return Worker(**environment)
        caches = self.folder / "caches" / environment.get("ONNXGRAD_TARGET", "host")
        kept = {
            "TORCHINDUCTOR_CACHE_DIR": str(caches / "torch"),
            "JAX_COMPILATION_CACHE_DIR": str(caches / "jax"),
        }
        # Not resolved: a virtual environment's interpreter is a link.
        apart = self.options.ort_training.absolute()
        python = apart if engine == "onnxruntime-training" else sys.executable
        return Worker(python, **NO_TELEMETRY | PEER_SETTINGS | kept | environment)

    def add(self, title, row, notes=(), drawn=True):
        """Prints and saves a row, which its first cell names. `drawn`: the seed bears on it."""
        if drawn and self.options.seed is not None:
            title += f" (seed {self.options.seed})"
        if title not in self.tables:
            print(report.heading(title, row))
        self.tables.setdefault(title, []).append({"cells": row, "notes": list(notes)})
        print(report.line(row, row), flush=True)
        self.output.write_text(json.dumps(self.tables, indent=1))

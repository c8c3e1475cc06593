"""One rank of a timed job, which `mpiexec` starts. Rank 0 prints its findings as JSON."""

import json
import os
import pickle
import statistics
import sys
from pathlib import Path

from benchmarks.timing import seconds_of
from benchmarks.workloads import CHECKED_STEPS

STEPS = 12
RANK, SIZE = int(os.environ.get("PMI_RANK", 0)), int(os.environ.get("PMI_SIZE", 1))


def ours(workload, folder, threads=1, **options):
    import onnxgrad as og
    from benchmarks.workloads import LEARNING_RATE

    model = og.load(workload.path(folder), threads=threads)
    return og.Trainer(model, "cross_entropy", og.optim.AdamW(LEARNING_RATE), **options)


class Theirs:
    """DistributedDataParallel over gloo, with the gradients as views of its buckets."""

    def __init__(self, workload, folder):
        from torch import distributed, nn

        from benchmarks.engines.pytorch import Trainer

        self._trainer = Trainer(workload, threads=1)
        if SIZE > 1 and not distributed.is_initialized():
            store = distributed.FileStore(os.environ["RENDEZVOUS"], SIZE)
            distributed.init_process_group("gloo", store=store, rank=RANK, world_size=SIZE)
        if SIZE > 1:
            self._trainer.model = nn.parallel.DistributedDataParallel(
                self._trainer.model, gradient_as_bucket_view=True, static_graph=True
            )

    def step(self, batch):
        import torch

        own = {name: x.reshape(SIZE, -1, *x.shape[1:])[RANK] for name, x in batch.items()}
        loss = torch.tensor(self._trainer.step(own) / SIZE)
        if SIZE > 1:
            torch.distributed.all_reduce(loss)
        return loss.item()


def traffic(trainer, batch):
    """What a step sends, and how long it has to hide that in."""
    steps = trainer.profile(batch).events
    starts = [n for n, (x, _) in enumerate(steps) if x.label == "Start"]
    last_product = max(n for n, (x, _) in enumerate(steps) if "Dot" in x.label)
    early = [steps[n][0].reads[0] for n in starts if n < last_product]
    late = [steps[n][0].reads[0] for n in starts if n > last_product]
    return {
        "early": [x.size * x.dtype.itemsize for x in early],
        "late": [x.size * x.dtype.itemsize for x in late],
        "sums": sum(x.label == "AllSum" for x, _ in steps),
        "window": sum(time for x, time in steps[starts[0] : last_product] if x.label != "Start"),
    }


def main(engine, workload, folder, options):
    make, batch = ours if engine == "onnxgrad" else Theirs, workload.batch()
    twin = make(workload.without_dropout(), folder, **options)
    found = {"losses": [twin.step(batch) for _ in range(CHECKED_STEPS)]}
    del twin
    trainer = make(workload, folder, **options)
    times = [seconds_of(lambda: trainer.step(batch)) for _ in range(2 + STEPS)]
    found["seconds"] = statistics.median(times[2:])
    if options.get("shard_optimizer") is False:
        found["traffic"] = traffic(trainer, batch)
    if RANK == 0:
        print(json.dumps(found))


if __name__ == "__main__":
    main(*pickle.loads(Path(sys.argv[1]).read_bytes()))

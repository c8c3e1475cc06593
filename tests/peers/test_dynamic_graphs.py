"""The benchmark's Tree-LSTM and tagger, trained by cells and by hand-batched PyTorch."""

import numpy as np
import pytest

from benchmarks.dynamic.tasks import Job, Tagger, Trees


@pytest.mark.parametrize("task", [Trees(5, 11, 7, 300, 3), Tagger(5, 10, 7, 3, 9, 300, 13, 4)])
def test_losses_follow_pytorchs(task):
    ours, theirs = (Job(engine, task).steps(30)[0] for engine in ("ours", "pytorch"))
    np.testing.assert_allclose(ours, theirs, rtol=2e-5)

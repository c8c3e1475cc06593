"""The processes of an MPI job. A process that no launcher started never loads MPI.

`launch` tells whether one did, `world` is what ranks say to each other, `lanes` carries it, and
`alarms` brings all ranks to a stop when one fails. `train.parallel` builds a step on these.
"""

from onnxgrad.distributed.launch import (
    join,
    rank,
    refuse_several,
    size,
    speaks,
    together,
    write_once,
)

__all__ = ["join", "rank", "refuse_several", "size", "speaks", "together", "write_once"]

"""Runs several launches on one block of their data after another, so that it stays in the cache."""

from dataclasses import dataclass

from onnxgrad.codegen import Kernel, select
from onnxgrad.dtypes import I64, U8
from onnxgrad.kernels import slots
from onnxgrad.kernels.tiles import tile_ranges


@dataclass(frozen=True)
class Chain:
    """The links are planned for one block, and find their operands in slots of the chain's own.

    Blocks lie in a grid that is `inner` wide, along which operand n has the strides `n.outer` and
    `n.inner`, in bytes. With an `n.scratch`, it is there in the thread's scratch memory instead.
    """

    links: int
    operands: int

    def __call__(self, k: Kernel) -> None:
        bases = k.local(slots.FIRST_FREE + self.operands, I64)
        bases[slots.FAULT] = 0
        for block in k.range(*tile_ranges(k, "block")[0]):
            outer, inner = block // k.word("inner"), block % k.word("inner")
            for n in range(self.operands):
                distance = outer * k.word(f"{n}.outer") + inner * k.word(f"{n}.inner")
                shared, own = k.buffer(str(n), U8) + distance, k.word(f"{n}.scratch")
                bases[slots.FIRST_FREE + n] = select(
                    own < 0, shared.address, k.scratch.address + own
                )
            for n in range(self.links):
                k.run(f"link{n}", bases)
                with k.when(bases[slots.FAULT].differs(0)):
                    for slot in (slots.FAULT_VALUE, slots.FAULT):
                        k.bases[slot] = bases[slot]
                    k.finish()

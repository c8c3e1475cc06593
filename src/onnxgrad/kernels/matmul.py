"""The matrix product. One kernel for each float type carries every contraction.

Batches, rows and the depth reach it as tables of offsets, so each may be any number of axes with
any strides. That is all that convolution and its gradients need: their left operand is a view of
sliding windows, which is never copied.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from onnxgrad.codegen import Kernel, Pointer, Vec
from onnxgrad.dtypes import I64, DType
from onnxgrad.kernels.block import BlockProduct, panel_width
from onnxgrad.kernels.loops import BOX_BYTES, run_epilogue
from onnxgrad.kernels.panels import CopyPanels, TurnPanels, pair_rows
from onnxgrad.kernels.tiles import tile_ranges


class Packing(IntEnum):
    """How a block of an operand is copied before it is multiplied."""

    NONE = 0  #: It is used where it lies.
    COPY = 1  #: Its rows or columns are adjacent in memory.
    TURN = 2  #: Its depth is.


@dataclass(frozen=True)
class MatMul:
    """c[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column].

    Each element is summed in order, `block` terms at a time, whatever the tiles are. Tiles of the
    depth give partial results, `c.part` apart. When a `band` of rows is complete, the `epilogue`
    kernel runs on it while it is still in the cache.
    """

    dtype: DType
    paired: bool = False  #: It rounds both operands to bfloat16.

    def __call__(self, k: Kernel) -> None:
        columns, rows, batches, (first, last) = tile_ranges(k, "column", "row", "batch", "depth")
        count, part = columns[1] - columns[0], first // k.word("depth_span")
        tables = ("c_row",) if self.paired else ("a_row", "a_step", "c_row")
        for batch in k.range(*batches):
            a, b, c = (k.buffer(x, self.dtype) + k.pointer(f"{x}.batch", I64)[batch] for x in "abc")
            for start in k.range(first, last.at_least(1), k.word("block")):
                depth = (last - start).at_most(k.word("block"))
                right = self._right(k, b, columns[0], count, start, depth)
                for row in k.range(*rows, k.word("band")):
                    height = (rows[1] - row).at_most(k.word("band"))
                    k.invoke(
                        BlockProduct(self.dtype, tables, self.paired),
                        **self._left(k, a, row, height, start, depth),
                        **right,
                        c=c + columns[0] + part * k.word("c.part"),
                        c_row=k.pointer("c.row", I64) + row,
                        rows=height,
                        columns=count,
                        depth=(depth + int(self.paired)) >> self.paired,
                        adds=start > first,
                    )
                    with k.when(start + depth >= last):
                        top = batch * k.word("row_count") + row
                        run_epilogue(k, (top, top + height), columns)

    def _right(
        self, k: Kernel, b: Pointer, column: Vec, count: Vec, start: Vec, depth: Vec
    ) -> dict[str, Any]:
        width, panel = panel_width(k.target, self.dtype), k.word("b.panel")
        panels = k.variable((k.scratch + BOX_BYTES).address)
        with k.when(k.word("packing").equals(Packing.NONE)):
            corner = column // width * panel + (start >> self.paired) * k.word("b.step")
            panels.value = (b + corner).address
        _pack(k, self, b, column, count, start, depth, Pointer.at(panels.value, self.dtype))
        return {"b": panels.value, "b_step": k.word("b.step"), "b_panel": panel}

    def _left(
        self, k: Kernel, a: Pointer, row: Vec, height: Vec, start: Vec, depth: Vec
    ) -> dict[str, Any]:
        rows, steps = k.pointer("a.row", I64), k.pointer("a.depth", I64)
        if not self.paired:
            return {"a": a, "a_row": rows + row, "a_step": steps + start}
        staged, run = (k.scratch + k.word("a.staged")).cast(self.dtype), k.word("a.run")
        across, down = k.word("a.staged_row"), k.word("a.staged_step")
        with k.when(k.word("a.packing").equals(Packing.TURN)):
            given: Any = {
                "source": a,
                "rows": rows + row,
                "steps": steps,
                "start": start,
                "run": run,
            }
            k.invoke(pair_rows, **given, lines=height, depth=depth, destination=staged, row=across)
        with k.when(k.word("a.packing").equals(Packing.COPY)):
            done = k.variable(0)
            for _ in k.loop():
                lines = (run - (row + done.value) % run).at_most(height - done.value)
                k.invoke(
                    CopyPanels(self.dtype, paired=True),
                    source=a + rows[row + done.value],
                    steps=steps + start,
                    lines=lines,
                    depth=depth,
                    destination=staged + done.value,
                    step=down,
                    panel=panel_width(k.target, self.dtype),
                )
                done.value += lines
                k.leave_if(done.value >= height)
        return {"a": staged, "a_row": across, "a_step": down}


@dataclass(frozen=True)
class Pack:
    """Makes the panels of a whole right operand, for products that use it again and again."""

    product: MatMul

    def __call__(self, k: Kernel) -> None:
        dtype = self.product.dtype
        (column, end), batches = tile_ranges(k, "column", "batch")
        for batch in k.range(*batches):
            b = k.buffer("b", dtype) + k.pointer("b.batch", I64)[batch]
            panels = k.buffer("panels", dtype) + batch * k.word("panels.batch")
            panels += column // panel_width(k.target, dtype) * k.word("b.panel")
            _pack(k, self.product, b, column, end - column, k.constant(0), k.word("depth"), panels)


def _pack(
    k: Kernel,
    form: MatMul,
    b: Pointer,
    column: Vec,
    count: Vec,
    start: Vec,
    depth: Vec,
    to: Pointer,
) -> None:
    block: Any = {"lines": count, "depth": depth, "destination": to, "panel": k.word("b.panel")}
    with k.when(k.word("packing").equals(Packing.COPY)):
        steps, width = k.pointer("b.depth", I64) + start, panel_width(k.target, form.dtype)
        copy = CopyPanels(form.dtype, form.paired)
        k.invoke(copy, source=b + column, steps=steps, step=width, **block)
    with k.when(k.word("packing").equals(Packing.TURN)):
        line = k.word("b.column")
        turn = TurnPanels(form.dtype, form.paired)
        k.invoke(turn, source=b + column * line + start, line=line, **block)

"""Attention, a block of queries at a time, so that its memory is linear in the length.

The gradient computes each block's weights again rather than keep them. Keys that a mask hides from
a whole block are never multiplied.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onnxgrad.codegen import Kernel, Pointer, Vec
from onnxgrad.dtypes import F32, I64, DType
from onnxgrad.kernels.block import BlockProduct, panel_width
from onnxgrad.kernels.panels import CopyPanels, TurnPanels
from onnxgrad.kernels.softmax import Rows, Weighting
from onnxgrad.kernels.tiles import tile_ranges


@dataclass(frozen=True)
class Attend:
    """Each operand has a table `.head` of offsets, a stride `.row`, and a `.width`.

    Neighbouring heads, `group` at a time, share their keys and values. Copies of operands, and the
    blocks of weights, are at offsets in scratch memory that `*.at` give.
    """

    weighting: Weighting
    gradient: bool

    def __call__(self, k: Kernel) -> None:
        (queries, heads), kind = tile_ranges(k, "query", "head"), self.weighting.mask
        for head in k.range(*heads):
            own = _Head(k, head)
            is_new = head.equals(heads[0]) | (head % k.word("group")).equals(0)
            with k.when(is_new):
                own.turn("k")
                own.copy("k" if self.gradient else "v", k.constant(0), k.word("keys"))
                if self.gradient:
                    own.turn("v")
            for first in k.range(*queries, k.word("block")):
                count = (queries[1] - first).at_most(k.word("block"))
                mask = None if kind is None else own.rows("mask", first, kind)
                rows = Rows(k, self.weighting, mask, head * k.word("query_count") + first, count)
                if self.gradient:
                    own.backward(rows, first, ~is_new | (first > 0))
                else:
                    own.forward(rows, first)


class _Head:
    def __init__(self, k: Kernel, head: Vec) -> None:
        self.k, self.head = k, head

    def rows(self, name: str, first: Vec | int = 0, dtype: DType = F32) -> Pointer:
        start = self.k.buffer(name, dtype) + self.k.pointer(f"{name}.head", I64)[self.head]
        return start + self.k.word(f"{name}.row") * first

    def _own(self, name: str) -> Pointer:
        return self.k.scratch.cast(F32) + self.k.word(f"{name}.at")

    def turn(self, name: str) -> None:
        k = self.k
        k.invoke(
            TurnPanels(F32),
            source=self.rows(name),
            line=k.word(f"{name}.row"),
            lines=k.word("keys"),
            depth=k.word(f"{name}.width"),
            destination=self._own(f"{name}.turned"),
            panel=k.word(f"{name}.pitch") * panel_width(k.target, F32),
        )

    def copy(self, name: str, first: Vec, count: Vec) -> None:
        k = self.k
        k.invoke(
            CopyPanels(F32),
            source=self.rows(name, first),
            steps=k.pointer(f"{name}.rows", I64),
            lines=k.word(f"{name}.width"),
            depth=count,
            destination=self._own(name),
            step=k.word(f"{name}.pitch"),
            panel=panel_width(k.target, F32),
        )

    def _score(self, block: str, left: str, right: str, rows: Rows, first: Vec) -> Pointer:
        """The products of the block's rows of `left` with every row of `right` that it needs."""
        k, width = self.k, panel_width(self.k.target, F32)
        self.copy(left, first, rows.count)
        pitch = k.word(f"{left}.pitch")
        a: Any = {"a": self._own(left), "a_row": pitch, "a_step": 1}
        b: Any = {"b": self._own(f"{right}.turned"), "b_step": width, "b_panel": pitch * width}
        c: Any = {"c": self._own(block), "c_row": k.word("pitch"), "adds": 0}
        sizes: Any = {"rows": rows.count, "columns": rows.keys, "depth": k.word(f"{left}.width")}
        k.invoke(BlockProduct(F32), **a, **b, **c, **sizes)
        return self._own(block)

    def _mix(self, result: str, first: Any, right: str, **rest: Any) -> None:
        k = self.k
        k.invoke(
            BlockProduct(F32),
            b=self._own(right),
            b_step=k.word(f"{right}.pitch"),
            b_panel=panel_width(k.target, F32),
            c=self.rows(result, first),
            c_row=k.word(f"{result}.row"),
            columns=k.word(f"{right}.width"),
            **rest,
        )

    def _for_queries(self, result: str, block: Pointer, right: str, rows: Rows, first: Vec) -> None:
        a: Any = {"a": block, "a_row": self.k.word("pitch"), "a_step": 1}
        self._mix(result, first, right, **a, rows=rows.count, depth=rows.keys, adds=0)

    def _for_keys(self, result: str, block: Pointer, right: str, rows: Rows, adds: Vec) -> None:
        k, a = self.k, {"a": block, "a_row": 1, "a_step": self.k.word("pitch")}
        self._mix(result, 0, right, **a, rows=rows.keys, depth=rows.count, adds=adds)
        with k.when(~adds):  # An empty sum gives the hidden keys their zeros.
            self._mix(
                result, rows.keys, right, **a, rows=k.word("keys") - rows.keys, depth=0, adds=0
            )

    def forward(self, rows: Rows, first: Vec) -> None:
        weights = self._score("weights", "q", "k", rows, first)
        rows.weigh(weights)
        self._for_queries("y", weights, "v", rows, first)

    def backward(self, rows: Rows, first: Vec, adds: Vec) -> None:
        weights = self._score("weights", "q", "k", rows, first)
        slopes = self._score("slopes", "dy", "v", rows, first)
        rows.weigh_back(weights, slopes, self._own("spare"))
        self._for_queries("dq", slopes, "k", rows, first)
        self._for_keys("dk", slopes, "q", rows, adds)
        self._for_keys("dv", weights, "dy", rows, adds)

"""The passes, in order."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

from onnxgrad.ir import Graph, Rule, rewrite
from onnxgrad.passes import expand
from onnxgrad.passes.fuse import fuse
from onnxgrad.passes.layout import choose_layouts
from onnxgrad.passes.legalise import legalise_products
from onnxgrad.passes.recognise import recognise
from onnxgrad.passes.simplify import simplify


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Graph], Graph]
    #: What runs in its place when it is switched off. None if it cannot be.
    instead: Callable[[Graph], Graph] | None = None


def _rules(*rules: Rule) -> Callable[[Graph], Graph]:
    return partial(rewrite, rules=rules)


def _unchanged(graph: Graph) -> Graph:
    return graph


PASSES = (
    Pass("inline", _rules(expand.inline_calls, expand.drop_markers)),
    Pass("simplify", simplify, _unchanged),
    Pass("recognise", recognise, _unchanged),
    Pass("decompose", _rules(expand.decompose, expand.drop_markers, expand.widen_halves)),
    Pass("layout", choose_layouts, _unchanged),
    Pass("legalise", _rules(legalise_products)),
    Pass("fuse", fuse, partial(fuse, enabled=False)),
)


def stages(graph: Graph, disabled: Collection[str] = ()) -> Iterator[tuple[str, Graph]]:
    """Each pass's name, and the graph after it."""
    for step in PASSES:
        graph = (step.instead if step.instead and step.name in disabled else step.run)(graph)
        yield step.name, graph

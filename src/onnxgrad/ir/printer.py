"""Graphs as text and as Graphviz source."""

import json
import textwrap

from onnxgrad.ir.graph import Graph
from onnxgrad.ir.value import MultiOp, Value


def _names(graph: Graph) -> dict[Value, str]:
    return {value: f"%{index}" for index, value in enumerate((*graph.inputs, *graph.nodes))}


def to_text(graph: Graph) -> str:
    names = _names(graph)
    lines = ["graph(" + ", ".join(f"{names[x]}: {x.type!r}" for x in graph.inputs) + ")"]
    for value in graph.nodes:
        typed = "" if isinstance(value.op, MultiOp) else f": {value.type!r}"
        operands = "".join(f" {names[x]}" for x in value.inputs)
        op = repr(value.op).removesuffix("()")
        lines.append(f"  {names[value]}{typed} = {op}{operands}  # {value.origin}")
        if isinstance(body := getattr(value.op, "body", None), Graph):
            lines.append(textwrap.indent(to_text(body), "    "))
    lines.append("  return " + ", ".join(names[x] for x in graph.outputs))
    return "\n".join(lines)


def to_dot(graph: Graph) -> str:
    names = _names(graph)
    lines = ["digraph {", "  node [shape=box];"]
    for value, name in names.items():
        # JSON escapes quotes, backslashes and newlines as Graphviz does, so names stay text.
        text = f"{type(value.op).__name__} {value.type!r}\n{value.origin}"
        border = ", peripheries=2" if value in graph.outputs else ""
        lines.append(f'  "{name}" [label={json.dumps(text, ensure_ascii=False)}{border}];')
        lines += [f'  "{names[x]}" -> "{name}";' for x in value.inputs]
    return "\n".join([*lines, "}"])

"""Low-rank adapters (Hu et al., 2021): adding them to a network, and merging them for a file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxgrad.dtypes import F32, Array, widened
from onnxgrad.errors import ArgumentError
from onnxgrad.names import listed, matching
from onnxgrad.onnx_io.edits.editor import Editor
from onnxgrad.onnx_io.edits.layers import ON_CODES, Kind, Layer, Layers
from onnxgrad.onnx_io.network import Adapter, Network, Stored
from onnxgrad.onnx_io.weights import find_uses, new_weight

_MULTIPLY = ("MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")
_WINDOW = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")


def with_adapters(
    network: Network,
    patterns: Sequence[str] | None,
    rank: int,
    alpha: float,
    rng: np.random.Generator,
) -> Network:
    editor = Editor(network)
    for target, name in _targets(Layers(editor), patterns).items():
        stem = f"{name.removesuffix('.weight')}.lora"
        if isinstance(target, Layer):
            adapter = _beside_layer(editor, target, stem, rank, alpha, rng)
        else:
            adapter = _onto_weight(editor, target, stem, rank, alpha, rng)
        editor.edits = replace(editor.edits, adapters=(*editor.edits.adapters, adapter))
    return editor.finish()


def _targets(layers: Layers, patterns: Sequence[str] | None) -> dict[Layer | Stored, str]:
    """Each with its most readable name. A weight stands for itself where no layer applies it."""
    network = layers.network
    own = [x for x in layers.all.values() if x.weight.stored.name not in network.edits.parameters]
    known: dict[Layer | Stored, list[str]] = {x: layers.names_of(x) for x in own}
    applied = {x.weight.stored for x in layers.all.values()}
    for name in network.parameters:
        tensor = network.constants[name]
        if tensor not in applied and sum(n > 2 for n in tensor.array.shape) > 1:
            known[tensor] = [network.aliases.get(name, name), name]
    chosen = _usual(layers, known) if patterns is None else _named(known, patterns)
    adapted = {adapter.weight for adapter in network.edits.adapters}
    new = {
        x: names[0]
        for x, names in known.items()
        if x in chosen and not (layers.is_adapted(x) if isinstance(x, Layer) else x.name in adapted)
    }
    if chosen and not new:
        raise ArgumentError(f"there are adapters already on {listed(known[x][0] for x in chosen)}")
    if not new:
        raise ArgumentError("there is no matrix product or convolution to adapt; name a weight")
    return new


def _is_lookup(target: Layer | Stored) -> bool:
    return isinstance(target, Layer) and target.kind is Kind.LOOKUP


def _usual(layers: Layers, known: dict[Layer | Stored, list[str]]) -> set[Layer | Stored]:
    """Every product and convolution but the classifier, which may be as wide as a vocabulary."""
    uses = find_uses(layers.network)

    def multiplies(x: Layer | Stored) -> bool:
        if isinstance(x, Layer):
            return not _is_lookup(x)
        return all(node.op_type.endswith(_MULTIPLY) for node, _ in uses[x])

    shape = next(iter(layers.network.outputs.values())).shape
    products = set(filter(multiplies, known))
    return products - {layers.classifier(None if shape is None else len(shape))} or products


def _named(known: dict[Layer | Stored, list[str]], patterns: Sequence[str]) -> set[Layer | Stored]:
    """A pattern adapts embeddings only if it matches nothing else: a tied head is not its table."""
    every = {name: name for names in known.values() for name in names}
    chosen: set[Layer | Stored] = set()
    for pattern in patterns:
        hits = matching(pattern, every, "matrix or layer")
        found = [x for x, names in known.items() if not hits.isdisjoint(names)]
        chosen.update([x for x in found if not _is_lookup(x)] or found)
    return chosen


def _beside_layer(
    editor: Editor, layer: Layer, stem: str, rank: int, alpha: float, rng: np.random.Generator
) -> Adapter:
    """y + (x A) B: no gradient is then taken with respect to anything of the weight's size."""
    given, on_codes = layer.node.attributes, layer.node.op_type in ON_CODES
    if on_codes:
        (x, base), total = _dequantised(editor, layer, stem), editor.fresh(f"{stem}/total")
    else:
        x, (base, total) = layer.input, editor.intercept(layer.output, f"{stem}/base")
    if layer.kind is Kind.CONVOLUTION:
        first = new_weight(rng, (rank, *layer.shape[1:]), math.prod(layer.shape[1:]))
        second = np.zeros((layer.width, rank) + (1,) * (first.ndim - 2))
    else:  # A look-up reads one row, where a product sums over all.
        first = new_weight(rng, (layer.shape[0], rank), 1 if _is_lookup(layer) else layer.shape[0])
        second = np.zeros((rank, layer.width))
    down = editor.parameter(f"{stem}_A", first, layer.dtype)
    up = editor.parameter(f"{stem}_B", second, layer.dtype)
    if layer.kind is Kind.CONVOLUTION:
        narrow = editor.node("Conv", [x, down], stem, **_window(layer))
    elif layer.kind is Kind.LOOKUP:
        narrow = editor.node("Gather", [down, x], stem)
    else:
        x = editor.node("Transpose", [x], stem) if given.get("transA") else x
        narrow = editor.node("MatMul", [x, down], stem)
    scale = editor.constant(f"{stem}/scale", alpha / rank, layer.dtype)
    scaled = editor.node("Mul", [narrow, scale], stem)
    widen = "Conv" if layer.kind is Kind.CONVOLUTION else "MatMul"
    editor.node("Add", [base, editor.node(widen, [scaled, up], stem)], stem, total)
    adapter = Adapter(down, up, scale, editor.last_node)
    if on_codes:
        editor.node("QuantizeLinear", [total, *layer.node.inputs[6:8]], stem, layer.output)
    return adapter


def _window(layer: Layer) -> dict[str, Any]:
    given = layer.node.attributes
    return {key: given[key] for key in _WINDOW if given.get(key, "NOTSET") != "NOTSET"}


def _dequantised(editor: Editor, layer: Layer, stem: str) -> tuple[str, str]:
    """Replace the node by a float one, and give its input and its result.

    The branch must join before the result is rounded, or a small change would be lost.
    """
    inputs, is_product = layer.node.inputs, layer.kind is Kind.PRODUCT
    scales = editor.network.constants.get(inputs[4])
    by_channel = {"axis": int(is_product)} if scales and scales.array.size > 1 else {}
    editor.move_after(layer.output)
    editor.remove(layer.output)
    x = editor.node("DequantizeLinear", inputs[:3], stem)
    operands = [x, editor.node("DequantizeLinear", inputs[3:6], stem, "", **by_channel)]
    for bias in inputs[8:]:
        step = editor.node("Mul", [inputs[1], inputs[4]], stem)
        operands.append(editor.node("Mul", [editor.cast(bias, F32, stem), step], stem))
    return x, editor.node("MatMul" if is_product else "Conv", operands, stem, **_window(layer))


def _onto_weight(
    editor: Editor, tensor: Stored, stem: str, rank: int, alpha: float, rng: np.random.Generator
) -> Adapter:
    """W + A B, for a weight of a subgraph's product, a recurrent layer or a fused op."""
    *leading, columns = tensor.array.shape
    editor.remove(tensor.name)
    editor.store(tensor.name, tensor)
    base, total = editor.intercept(tensor.name, f"{stem}/total")
    rows = math.prod(leading)
    down = editor.parameter(f"{stem}_A", new_weight(rng, (*leading, rank), rows), tensor.dtype)
    up = editor.parameter(f"{stem}_B", np.zeros((rank, columns)), tensor.dtype)
    scale = editor.constant(f"{stem}/scale", alpha / rank, tensor.dtype)
    change = editor.node("MatMul", [editor.node("Mul", [down, scale], stem), up], stem)
    editor.node("Add", [base, change], stem, total)
    return Adapter(down, up, scale, editor.last_node, tensor.name)


def merged(network: Network) -> Network:
    """A network for writing, in which float weights have taken in their adapters."""
    if not network.edits.adapters:
        return network
    editor = Editor(network)
    layers, joins = Layers(editor), {node.name: node for node in editor.nodes}
    new: dict[Stored, Stored] = {}
    for adapter in network.edits.adapters:
        join = joins[adapter.join]
        layer = layers.all.get(join.input[0])
        weight = layer.weight if layer else layers.operand(join.input[0])
        if weight is None or weight.is_quantised:
            continue
        old, change = weight.stored, _change(network, adapter, layer)
        total = replace(old, contents=old.array + change.transpose(np.argsort(weight.order)))
        if all(editor.uses[name] == 1 for name in weight.path):
            new[old] = total
        else:
            copy = replace(total, name="", contents=total.array.transpose(weight.order))
            name = editor.fresh(f"{adapter.down.rpartition('.lora')[0]}.merged")
            editor.store(name, replace(copy, dtype=weight.dtype))
            editor.rewire(layer.output if layer else join.output[0], weight.path[-1], name)
        editor.bypass(join)
    editor.substitute(new)
    return editor.linked()


def _change(network: Network, adapter: Adapter, layer: Layer | None) -> Array:
    """What to add to the weight, as its node sees it."""
    down, up, scale = (
        network.constants[x].array for x in (adapter.down, adapter.up, adapter.scale)
    )
    down = down * scale.astype(widened(scale.dtype))
    if layer and layer.kind is Kind.CONVOLUTION:
        return np.tensordot(up.reshape(up.shape[:2]), down, 1)
    given = layer.node.attributes if layer else {}
    change: Array = down / given.get("alpha", 1) @ up
    return change.T if given.get("transB") else change

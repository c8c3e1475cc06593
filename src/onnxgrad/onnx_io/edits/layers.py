"""Finds a network's layers: the nodes that apply a stored matrix, float or quantised."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from enum import Enum, auto

from onnxgrad.dtypes import F32, FLOATS, DType
from onnxgrad.onnx_io.aliases import GENERATED, beside_bias
from onnxgrad.onnx_io.declarations import element_type
from onnxgrad.onnx_io.edits.editor import Editor
from onnxgrad.onnx_io.network import Node, Stored

#: These take and give codes, so their layers have no float ends until they are taken apart.
ON_CODES = ("QLinearMatMul", "QLinearConv")
_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear")
#: What quantisers put after a weight's name.
_QUANTISED = re.compile(r"_(quantized|Q\d+|DQ_Q\d+)$")
#: What may come between a classifier's product and the model's output.
_SQUASHES = {"Softmax", "LogSoftmax", "Sigmoid", "ArgMax"}
_PASSES = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout"}
_PASSES |= {"QuantizeLinear", "DequantizeLinear", *_SQUASHES}
_SCORES = re.compile("logit|score|prob", re.IGNORECASE)
_CLASSIFIER = re.compile("classif|lm_head", re.IGNORECASE)
_FEATURES = re.compile("embed|hidden|feature|pool", re.IGNORECASE)


class Kind(Enum):
    PRODUCT = auto()
    CONVOLUTION = auto()
    LOOKUP = auto()


@dataclass(frozen=True)
class Operand:
    """A stored tensor as a node sees it."""

    stored: Stored
    path: tuple[str, ...]  #: Its names on the way there.
    order: tuple[int, ...]  #: Its axes, as the stored tensor's.
    dtype: DType
    is_quantised: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.array.shape[axis] for axis in self.order)


@dataclass(frozen=True, eq=False)
class Layer:
    kind: Kind
    node: Node
    weight: Operand
    #: A matrix is (inputs, outputs), and filters are (outputs, inputs, ...).
    shape: tuple[int, ...]
    #: Floats of `dtype`, before any quantiser of the layer and after its scaling; or indices.
    input: str
    output: str
    dtype: DType

    @property
    def width(self) -> int:
        return self.shape[0 if self.kind is Kind.CONVOLUTION else 1]


class Layers:
    """Those of the main graph, by the names of their outputs."""

    def __init__(self, editor: Editor) -> None:
        self.editor, self.network = editor, editor.network
        self.makers = {y: node for node in self.network.nodes for y in node.outputs if y}
        self.users: dict[str, list[Node]] = defaultdict(list)
        for node in self.network.nodes:
            for name in node.needs:
                self.users[name].append(node)
        self._joins = {adapter.join for adapter in self.network.edits.adapters}
        found = (self._layer(x) for x in self.network.nodes if self._is_editable(x))
        self.all = {layer.output: layer for layer in found if layer}

    def _is_editable(self, node: Node) -> bool:
        written = self.editor.maker(node.outputs[0]) if node.outputs else None
        return written is not None and written.op_type == node.op_type

    def node_name(self, output: str) -> str:
        written = self.editor.maker(output)
        return "" if written is None else str(written.name)

    def operand(self, name: str) -> Operand | None:
        if stored := self.network.constants.get(name):
            order = tuple(range(stored.array.ndim))
            return Operand(stored, (name,), order, stored.dtype, stored.dtype not in FLOATS)
        node = self.makers.get(name)
        steps = ("Identity", "Transpose", "Cast", "QuantizeLinear", "DequantizeLinear")
        if not node or node.op_type not in steps or not (x := self.operand(node.inputs[0])):
            return None
        x = replace(x, path=(*x.path, name))
        match node.op_type:
            case "Transpose":
                perm = node.attributes.get("perm") or reversed(range(len(x.order)))
                return replace(x, order=tuple(x.order[axis] for axis in perm))
            case "Cast":
                return replace(x, dtype=element_type(node.attributes["to"]))
            case "QuantizeLinear" | "DequantizeLinear":
                return replace(x, dtype=self._type_of(node.inputs[1]), is_quantised=True)
        return x

    def _type_of(self, scale: str) -> DType:
        return found.dtype if (found := self.operand(scale)) else F32

    def _layer(self, node: Node) -> Layer | None:
        if len(node.inputs) < 2:
            return None
        x, stored = node.inputs[1::-1] if node.op_type == "Gather" else node.inputs[:2]
        stored = node.inputs[3] if node.op_type in ON_CODES else stored
        weight, given = self.operand(stored), node.attributes
        if weight is None or self.operand(x):
            return None
        kind, shape, dtype = Kind.PRODUCT, weight.shape, weight.dtype
        start: str | None = x
        end: str | None = node.outputs[0]
        match node.op_type:
            case "MatMul":
                pass
            case "Gemm" if given["alpha"]:
                shape = shape[::-1] if given["transB"] else shape
            case "Conv" if given["group"] == 1:
                kind = Kind.CONVOLUTION
            case "Gather" if given["axis"] == 0:
                kind = Kind.LOOKUP
            case "MatMulNBits":
                shape, dtype = (given["K"], given["N"]), self._type_of(node.inputs[2])
            case "DynamicQuantizeMatMul":
                dtype = F32
            case "MatMulIntegerToFloat":
                start, dtype = self._unquantised(x), self._type_of(node.inputs[3])
            case "MatMulInteger" | "ConvInteger" if given.get("group", 1) == 1:
                kind = Kind.CONVOLUTION if node.op_type == "ConvInteger" else kind
                start, end, dtype = self._unquantised(x), self._rescaled(node), F32
            case "QLinearMatMul" | "QLinearConv" if given.get("group", 1) == 1:
                kind, dtype = Kind.CONVOLUTION if node.op_type == "QLinearConv" else kind, F32
            case _:
                return None
        fits = kind is Kind.CONVOLUTION or len(shape) == 2
        if not (start and end and fits and dtype in FLOATS and all(shape)):
            return None
        return Layer(kind, node, weight, shape, start, end, dtype)

    def _unquantised(self, codes: str) -> str | None:
        maker = self.makers.get(codes)
        return maker.inputs[0] if maker and maker.op_type in _QUANTISERS else None

    def _rescaled(self, node: Node) -> str | None:
        """An integer product is cast, perhaps after a bias, and multiplied by the scales."""
        while (user := self.sole_user(node.outputs[0])) and user.op_type in ("Add", "Cast"):
            node = user
        return user.outputs[0] if user and (node.op_type, user.op_type) == ("Cast", "Mul") else None

    def sole_user(self, name: str) -> Node | None:
        users = self.users[name]
        return users[0] if len(users) == 1 and name not in self.network.outputs else None

    def _continued(self, node: Node) -> str | None:
        """The input that it only adds a bias or an adapter's branch to, if it does."""
        if node.op_type != "Add":
            return None
        if self.node_name(node.outputs[0]) in self._joins:
            return node.inputs[0]
        variable = [x for x in node.inputs if not self.operand(x)]
        return variable[0] if len(variable) == 1 else None

    def is_adapted(self, layer: Layer) -> bool:
        user = self.sole_user(layer.output)
        return user is not None and self.node_name(user.outputs[0]) in self._joins

    def end_of(self, layer: Layer) -> str:
        """Its result, with its adapter and its bias."""
        name = layer.output
        while (user := self.sole_user(name)) and self._continued(user) == name:
            name = user.outputs[0]
        return name

    def names_of(self, layer: Layer) -> list[str]:
        """Everything that a pattern may call it, the most readable first."""
        node, own = layer.node, layer.weight.stored.name
        plain = _QUANTISED.sub("", own)
        last = self.makers[self.end_of(layer)]
        of_weight = [self.network.aliases.get(own, ""), plain, beside_bias(node, last)]
        of_node = [node.scope and f"{node.scope}.weight", node.scope]
        is_shared = any(len(self.users[name]) > 1 for name in layer.weight.path)
        names = [*of_node, *of_weight] if is_shared else [*of_weight, *of_node]
        names += [own, self.node_name(node.outputs[0]), node.outputs[0], last.outputs[0]]
        return sorted(filter(None, names), key=lambda name: bool(GENERATED.match(name)))

    def classifier(self, rank: int | None) -> Layer | None:
        """The layer that makes the first output, which has `rank` axes, if that holds scores.

        An encoder may end in a product too, so scores for each token must show themselves.
        """
        name = first = next(iter(self.network.outputs))
        are_scores = bool(_SCORES.search(first))
        while name not in self.all:
            node = self.makers.get(name)
            source = node and (node.inputs[0] if node.op_type in _PASSES else self._continued(node))
            if not node or not source:
                return None
            name, are_scores = source, are_scores or node.op_type in _SQUASHES
        layer = self.all[name]
        tables = [x.shape for x in self.all.values() if x.kind is Kind.LOOKUP]
        are_scores |= layer.shape[::-1] in tables and layer.shape[0] != layer.shape[1]
        are_scores |= any(map(_CLASSIFIER.search, self.names_of(layer)))
        are_scores |= rank in (1, 2) and not _FEATURES.search(first)
        return layer if are_scores and layer.kind is not Kind.LOOKUP else None

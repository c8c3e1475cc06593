"""A loaded model inside an exported function keeps its own nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from onnx import GraphProto, ModelProto, helper, inliner, numpy_helper, version_converter

from onnxgrad import ops
from onnxgrad.dtypes import widened
from onnxgrad.errors import UnsupportedError
from onnxgrad.ir import Dim, Extent, Graph, MultiOp, Scope, TensorType, Value, hint, replay
from onnxgrad.ir.extent import Symbol
from onnxgrad.onnx_io import feeds, protos
from onnxgrad.onnx_io.export.builder import Builder, declared
from onnxgrad.onnx_io.export.table import writes
from onnxgrad.onnx_io.network import Network, Port, Stored, every_node
from onnxgrad.onnx_io.registry import canonical_domain
from onnxgrad.onnx_io.writer import SMALL_TENSOR
from onnxgrad.ops import Composite, DataDependent, Parameter, Tensor, context
from onnxgrad.transforms import tree
from onnxgrad.transforms.tracing import Traced, trace

Tensors = dict[str, Tensor]
#: Stands for an extent that data decides. It must not pass for a fixed one, so it is no likely one.
_UNKNOWN = 10_007


@dataclass
class Models:
    """What an export learns from the models that its function calls."""

    scope: Scope
    networks: list[Network] = field(default_factory=list)
    #: Each extent that was fed to a dynamic axis, with that axis and its name.
    dynamic: list[tuple[Extent, int, str]] = field(default_factory=list)
    calls: list[ModelCall] = field(default_factory=list)
    traced_as: dict[Symbol, Extent] = field(default_factory=dict)


#: Set while a function is traced for export.
exporting: ContextVar[Models | None] = ContextVar("exporting", default=None)


def note(network: Network, fed: Mapping[str, Any]) -> None:
    """Tell the export, if this is one, what a model is fed."""
    if models := exporting.get():
        models.networks.append(network)
        for name, x in fed.items():
            pairs = zip(network.inputs[name].shape or (), getattr(x, "shape", ()), strict=False)
            for axis, (label, extent) in enumerate(pairs):
                if isinstance(label, str):
                    models.dynamic.append(
                        (extent, axis, f"{name}_{axis}" if label == "?" else label)
                    )


@dataclass(frozen=True, eq=False)
class ModelCall(Composite, MultiOp):
    """Of the inputs and the weights. A gradient or a batch takes it apart like any composite."""

    network: Network
    inputs: list[str]
    outputs: list[str]
    types: list[TensorType]
    traced: Callable[[dict[str, Value]], list[Value]]
    #: What tracing the body assumed of the extents. The model's own nodes assume none of it.
    guards: set[Any]
    scope: Scope

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def infer_results(self, *inputs: TensorType) -> Sequence[TensorType]:
        return self.types

    def decompose(self, *inputs: Tensor) -> list[Tensor]:
        self.scope.guards |= self.guards
        return list(
            map(Tensor, self.traced(dict(zip(self.inputs, (x.value for x in inputs), strict=True))))
        )


def call(
    network: Network, fed: Tensors, names: Sequence[str], run: Callable[[Tensors], Tensors]
) -> Tensors:
    """`run(fed)`; as one op, if this is an export and the file's nodes mean the same."""
    models = exporting.get()
    if models is None or not _can_keep(network, fed, names):
        return run(fed)
    scope, before = models.scope, models.scope.guards.copy()
    varying = {name: x.type for name, x in fed.items() if not ops.is_static(x)}
    traced: Traced | DataDependent
    try:
        traced = trace(
            lambda *xs: run(fed | dict(zip(varying, xs, strict=True))),
            [*varying.values()],
            [*varying],
        )
    except DataDependent as error:  # Its own nodes can do what a trace cannot.
        traced, types = error, [_as_declared(network.outputs.get(x), error) for x in names]
    else:
        if traced.keys or traced.structure != tree.flatten(dict.fromkeys(names, 0))[1]:
            return run(fed)
        types = [y.type for y in traced.graph.outputs]
    guards = scope.guards - before
    scope.guards -= guards
    if guards or isinstance(traced, DataDependent):
        types = [
            _unassumed(models, network.outputs.get(x), y) for x, y in zip(names, types, strict=True)
        ]

    def apply(operands: dict[str, Value]) -> list[Value]:
        if isinstance(traced, DataDependent):
            raise traced
        read = [*varying, *(x.name for x in traced.parameters)]
        return replay(
            traced.graph,
            [*map(operands.__getitem__, read), *replay(Graph([], traced.captured), [])],
        )

    operands = {
        x.name: x.contents for x in network.tensors if isinstance(x.contents, Parameter)
    } | fed
    op = ModelCall(network, list(operands), list(names), types, apply, guards, scope)
    models.calls.append(op)
    return dict(
        zip(names, map(Tensor, op.results(*[x.value for x in operands.values()])), strict=True)
    )


def _can_keep(network: Network, fed: Tensors, names: Sequence[str]) -> bool:
    mode = context.mode.get()
    has_modes = any(
        x.op_type in ("Dropout", "BatchNormalization") for x in every_node(network.nodes)
    )
    if (has_modes and mode.training is not None) or not all(
        type(x) is Tensor for x in fed.values()
    ):
        return False
    graph = ModelProto.FromString(network.skeleton).graph
    own = {x.name for x in (*graph.input, *graph.initializer)}
    own.update(y for node in graph.node for y in node.output)
    weights = [x.name for x in network.tensors if isinstance(x.contents, Parameter)]
    is_baked = feeds.baked_batch(network, {name: x.type for name, x in fed.items()})
    return own.issuperset([*names, *weights]) and not is_baked


def _as_declared(port: Port | None, failure: DataDependent) -> TensorType:
    if (
        port is None
        or port.around
        or port.holds_strings
        or port.dtype is None
        or port.shape is None
    ):
        raise failure
    return TensorType(port.dtype, tuple(n if isinstance(n, int) else _UNKNOWN for n in port.shape))


def _unassumed(models: Models, port: Port | None, type: TensorType) -> TensorType:
    """A result's extents may rest on guards, so those that can vary are measured at run time."""
    known = {name: extent for extent, _, name in models.dynamic}
    given = (
        port.shape if port and port.shape and len(port.shape) == type.rank else ["?"] * type.rank
    )

    def extent(declared: int | str, traced: Extent) -> Extent:
        if declared == hint(traced):
            return hint(traced)
        if (
            isinstance(declared, str)
            and declared in known
            and hint(traced) in (_UNKNOWN, hint(known[declared]))
        ):
            return known[declared]
        if (isinstance(traced, Dim) and traced.symbol) or hint(traced) < 2:
            return traced
        measured = models.scope.symbol(hint(traced))
        assert measured.symbol
        models.traced_as[measured.symbol] = traced
        return measured

    return type.with_shape(tuple(map(extent, given, type.shape)))


@writes(ModelCall)
def own_nodes(g: Builder, value: Any, *operands: str) -> list[str]:
    op: ModelCall = value.op
    network, document = op.network, g.document
    model, outside = _converted(network, op.outputs, document.opset)
    names = {}
    for name, operand, given in zip(op.inputs, operands, value.inputs, strict=True):
        stored = network.constants.get(name)
        names[name] = g.cast(
            operand, given.type.dtype, stored.dtype if stored else given.type.dtype
        )
    for name, stored in outside.items():
        if name not in names:
            array = stored.array.astype(stored.dtype, copy=False)
            names[name] = document.constants.get(stored) or document.store(name, array)
            document.constants[stored] = names[name]
    for tensor in (x for x in model.graph.initializer if x.name not in names):
        names[tensor.name] = document.store(tensor.name, numpy_helper.to_array(tensor))
    _rename(model.graph, names, document.fresh)
    g.nodes += model.graph.node
    document.domains |= {
        x.domain: x.version for x in model.opset_import if canonical_domain(x.domain)
    }
    results = []
    for name, type in zip(op.outputs, op.types, strict=True):
        g.measure(names[name], type.shape)
        # Half-precision weights are traced as float32, which widens the results.
        is_wide = type.dtype == widened(type.dtype) and any(
            widened(x.dtype) != x.dtype for x in network.tensors
        )
        results.append(
            g.node("Cast", names[name], to=helper.np_dtype_to_tensor_dtype(type.dtype))
            if is_wide
            else names[name]
        )
    return results


def _converted(
    network: Network, outputs: Sequence[str], opset: int
) -> tuple[ModelProto, dict[str, Stored]]:
    """The nodes that the outputs need, in `opset`; and the tensors that have become inputs."""
    model = ModelProto.FromString(network.skeleton)
    graph, outside = model.graph, {}
    for name in [x.name for x in graph.initializer] + [
        x.output[0] for x in graph.node if x.op_type == "Constant"
    ]:
        stored = network.constants[name]
        if isinstance(stored.contents, Parameter) or stored.array.nbytes > SMALL_TENSOR:
            outside[name] = stored
    for tensor, stored in zip(protos.tensors(model), network.tensors, strict=True):
        if outside.get(stored.name) is not stored:
            tensor.CopyFrom(numpy_helper.from_array(stored.array, tensor.name))
    inputs = [x for x in graph.input if x.name not in outside]
    inputs += [declared(name, TensorType(x.dtype, x.array.shape)) for name, x in outside.items()]
    order = {y: place for place, x in enumerate(network.nodes) for y in x.outputs}
    nodes = [x for x in graph.node if outside.keys().isdisjoint(x.output)]
    nodes.sort(key=lambda node: max((order.get(y, -1) for y in node.output), default=-1))
    declarations = {x.name: x for x in graph.output}
    graph.CopyFrom(
        helper.make_graph(
            protos.needed(nodes, outputs),
            graph.name,
            inputs,
            [declarations.get(x) or helper.make_empty_tensor_value_info(x) for x in outputs],
            [x for x in graph.initializer if x.name not in outside],
        )
    )
    model.ir_version = max(model.ir_version, 4)
    model = inliner.inline_local_functions(model) if model.functions else model
    if all(canonical_domain(x.domain) for x in model.opset_import):
        return model, outside
    try:
        return version_converter.convert_version(model, opset), outside
    except (RuntimeError, version_converter.ConvertError) as error:
        raise UnsupportedError(
            f"ONNX cannot convert the model from opset {protos.opset_of(model)} to {opset}: {error}"
        ) from error


def _rename(graph: GraphProto, names: dict[str, str], fresh: Callable[[str], str]) -> None:
    """Give whatever the nodes define a name that is free in the file: its own, if that is."""
    for node in graph.node:
        for inner in protos.subgraphs(node):
            own = names | {x.name: fresh(x.name) for x in (*inner.input, *inner.initializer)}
            _rename(inner, own, fresh)
            del inner.value_info[:]
            for port in (*inner.input, *inner.initializer, *inner.output):
                port.name = own[port.name]
        node.input[:] = [x and names[x] for x in node.input]
        node.name = node.name and fresh(node.name)
        names |= {y: fresh(y) for y in node.output if y}
        node.output[:] = [y and names[y] for y in node.output]

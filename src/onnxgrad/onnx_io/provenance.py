"""What PyTorch's exporters let on about where each tensor of a file came from."""

from __future__ import annotations

import re

from onnx import ModelProto

from onnxgrad.dtypes import FLOATS
from onnxgrad.onnx_io.network import Claim, Stored

_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CONSTANT_NODE = re.compile(r".*/Constant(_\d+)?_output_0")


def record_claims(model: ModelProto, constants: dict[str, Stored]) -> None:
    if model.producer_name == "pytorch":
        _from_names(constants)
    _from_metadata(model, constants)


def _from_names(constants: dict[str, Stored]) -> None:
    """The TorchScript exporter makes initializers of what a module holds, and nodes of the rest."""
    floats = {name: x for name, x in constants.items() if x.dtype in FLOATS}
    if not any(x.is_initializer and x.array.ndim for x in floats.values()):
        return  # Some tool has moved the weights to nodes too.
    for name, tensor in floats.items():
        if _CONSTANT_NODE.fullmatch(name):
            tensor.claim = Claim.CONSTANT
        elif tensor.is_initializer and name.startswith(("onnx::Mul_", "onnx::Add_")):
            tensor.claim = Claim.DERIVED


def _from_metadata(model: ModelProto, constants: dict[str, Stored]) -> None:
    graph = model.graph
    notes = {
        x.name: {y.key: y.value for y in x.metadata_props}
        for x in (*graph.input, *graph.value_info)
    }
    signature = next((x.value for x in graph.metadata_props if x.key == _SIGNATURE), "")
    kinds = {name: kind for kind, name in re.findall(r": (\w+) target='([^']*)'", signature)}
    kinds |= {name: note[_KIND] for name, note in notes.items() if _KIND in note}
    for name in notes.keys() & constants.keys():
        tensor, origins = (
            constants[name],
            re.findall("'([^']*)'", notes[name].get(_FOLDED_FROM, "")),
        )
        weights = [x for x in origins if kinds.get(x) == "PARAMETER"]
        if kinds.get(name) == "PARAMETER":
            tensor.claim = Claim.WEIGHT
        elif weights:
            tensor.claim = Claim.DERIVED
        elif not kinds.keys().isdisjoint([name, *origins]) or (signature and origins):
            tensor.claim = Claim.CONSTANT
        readable = (x for x in weights or origins if (weights or "." in x) and x not in constants)
        tensor.source = next(readable, "")

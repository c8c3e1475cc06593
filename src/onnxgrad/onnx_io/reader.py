"""From a file to a `Network`."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, ValueInfoProto, numpy_helper

from onnxgrad.dtypes import ALL, DType
from onnxgrad.errors import ArgumentError, FileError, ModelError, UnsupportedError
from onnxgrad.onnx_io import protos
from onnxgrad.onnx_io.flatten import flatten
from onnxgrad.onnx_io.network import Network, Port, Stored
from onnxgrad.onnx_io.weights import find_weights

_EXPORTED_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"


def read_network(source: Any) -> Network:
    """`source` is a path, the bytes of a file, or a `ModelProto`, which is left as it is."""
    network = Network(paths=[Path(source)] if isinstance(source, str | os.PathLike) else [])
    _fill(network, _parse(source, network.paths))
    find_weights(network)  # The parser's copy of the weights is gone before their own is made.
    return network


def _fill(network: Network, model: ModelProto) -> None:
    found = list(protos.tensors(model))
    network.tensors = [_read_tensor(tensor, network.paths) for tensor in found]
    stored = dict(zip(map(id, found), network.tensors, strict=True))
    for tensor in found:
        protos.clear_contents(tensor)
    network.skeleton = model.SerializeToString()

    graph = model.graph
    network.inputs = {info.name: _port(info) for info in graph.input}
    network.outputs = {info.name: _port(info) for info in graph.output}
    flatten(model, stored, network)
    for info in (*graph.input, *graph.value_info):
        kinds = [entry.value for entry in info.metadata_props if entry.key == _EXPORTED_KIND]
        if kinds and info.name in network.constants:
            network.constants[info.name].is_buffer = kinds != ["PARAMETER"]


def _parse(source: Any, paths: list[Path]) -> ModelProto:
    model, label = ModelProto(), str(paths[0]) if paths else "the model"
    if isinstance(source, ModelProto):
        model.CopyFrom(source)
    elif paths or isinstance(source, bytes | bytearray | memoryview):
        try:
            model.ParseFromString(paths[0].read_bytes() if paths else bytes(source))
        except OSError as error:
            raise FileError(f"cannot read {label}: {error.strerror}") from error
        except DecodeError as error:
            raise ModelError(f"{label} is not an ONNX file, or is cut short") from error
    else:
        raise ArgumentError(
            f"a model is a path, bytes or a ModelProto, not {type(source).__name__}"
        )
    if not model.graph.output:
        raise ModelError(f"{label} is not an ONNX model: it has no graph with outputs")
    return model


def element_type(number: int, of: str) -> DType:
    try:
        dtype: DType = onnx.helper.tensor_dtype_to_np_dtype(number)
    except KeyError:
        raise ModelError(f"{of} has the unknown element type {number}") from None
    if dtype not in ALL:
        raise UnsupportedError(f"{of} has the element type {TensorProto.DataType.Name(number)}")
    return dtype


def _port(info: ValueInfoProto) -> Port:
    if info.type.WhichOneof("value") not in (None, "tensor_type"):
        raise UnsupportedError(f"{info.name!r} is a {info.type.WhichOneof('value')}, not a tensor")
    declared = info.type.tensor_type
    dtype = element_type(declared.elem_type, repr(info.name)) if declared.elem_type else None
    shape = tuple(
        axis.dim_value if axis.dim_value > 0 else axis.dim_param or "?"
        for axis in declared.shape.dim
    )
    return Port(info.name, dtype, shape if declared.HasField("shape") else None)


def _read_tensor(tensor: TensorProto, paths: list[Path]) -> Stored:
    label = f"the tensor {tensor.name!r}"
    dtype = element_type(tensor.data_type, label)
    external = tensor.data_location == TensorProto.EXTERNAL
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("it has a negative extent")
        array = _read_external(tensor, dtype, paths) if external else numpy_helper.to_array(tensor)
    except ValueError as error:
        raise ModelError(f"{label} does not hold {dtype}{list(tensor.dims)}: {error}") from error
    return Stored(array, dtype, external)


def _read_external(tensor: TensorProto, dtype: DType, paths: list[Path]) -> Any:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    where = f"the tensor {tensor.name!r} is stored in {location!r}"
    if not paths:
        raise ModelError(f"{where}: load the model by its path, so that this file can be found")
    path = Path(os.path.realpath(paths[0].parent / location))
    # Download caches link both files into a store, so the folder of the link's target counts too.
    folders = paths[0].parent.resolve(), paths[0].resolve().parent
    if os.path.isabs(location) or not any(map(path.is_relative_to, folders)):
        raise ModelError(f"{where}, which is outside the model's folder")
    if not path.is_file():
        raise FileError(f"{where}, which is not a file beside the model")
    offset, count = int(entries.get("offset", 0)), math.prod(tensor.dims)
    if not 0 <= offset <= path.stat().st_size - count * dtype.itemsize:
        raise ModelError(f"{where}, which is too short: it ends before the tensor does")
    paths += [] if path in paths[1:] else [path]
    try:
        return np.fromfile(path, dtype, count, offset=offset).reshape(tensor.dims)
    except OSError as error:
        raise FileError(f"{where}, which cannot be read: {error.strerror}") from error

"""From a file to a `Network`."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, numpy_helper

from onnxgrad.dtypes import U8, DType, bits_of
from onnxgrad.errors import ArgumentError, FileError, ModelError, UnsupportedError
from onnxgrad.onnx_io import protos
from onnxgrad.onnx_io.declarations import element_type
from onnxgrad.onnx_io.flatten import link
from onnxgrad.onnx_io.network import Network, Stored
from onnxgrad.onnx_io.provenance import record_claims
from onnxgrad.onnx_io.sharing import with_own_statistics
from onnxgrad.onnx_io.weights import find_weights


def read_network(source: Any, despite_blockers: bool = False) -> Network:
    """`source` is a path, the bytes of a file, or a `ModelProto`, which is left as it is."""
    network = Network(paths=[Path(source)] if isinstance(source, str | os.PathLike) else [])
    _read(network, _parse(source, network.paths))
    if network.blockers and not despite_blockers:
        lines = [
            f"  {what}: {', '.join(map(repr, nodes))}" for what, nodes in network.blockers.items()
        ]
        raise UnsupportedError("\n".join(["the model needs ops that onnxgrad lacks:", *lines]))
    find_weights(network)  # The parser's copy of the weights is gone before their own is made.
    return with_own_statistics(network)


def _read(network: Network, model: ModelProto) -> None:
    if damaged := next((x for x in protos.names(model) if isinstance(x, bytes)), None):
        raise ModelError(f"the file is damaged: the name {damaged!r} is not UTF-8")
    protos.make_float_lists_tensors(model)
    found = list(protos.tensors(model))
    stored = {id(tensor): _read_tensor(tensor, network.paths) for tensor in found}
    for tensor in found:
        protos.clear_contents(tensor)
    network.metadata = {x.key: x.value for x in model.metadata_props}
    link(network, model, stored)
    record_claims(model, network.constants)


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
    offset, size = int(entries.get("offset", 0)), -(-math.prod(tensor.dims) * bits_of(dtype) // 8)
    if not 0 <= offset <= path.stat().st_size - size:
        raise ModelError(f"{where}, which is too short: it ends before the tensor does")
    paths += [] if path in paths[1:] else [path]
    try:
        raw = np.fromfile(path, U8, size, offset=offset)
    except OSError as error:
        raise FileError(f"{where}, which cannot be read: {error.strerror}") from error
    if bits_of(dtype) >= 8:
        return raw.view(dtype).reshape(tensor.dims)
    packed = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=raw.tobytes())
    return numpy_helper.to_array(packed)

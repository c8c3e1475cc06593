"""The types that a file declares."""

import onnx
from onnx import TensorProto, ValueInfoProto

from onnxgrad.dtypes import HELD, DType
from onnxgrad.errors import ModelError, UnsupportedError
from onnxgrad.onnx_io.network import Port


def element_type(number: int, of: str = "the result") -> DType:
    """Strings have NumPy's object type."""
    try:
        dtype: DType = onnx.helper.tensor_dtype_to_np_dtype(number)
    except KeyError:
        raise ModelError(f"{of} has the unknown element type {number}") from None
    if dtype not in HELD and not dtype.hasobject:
        raise UnsupportedError(f"{of} has the element type {TensorProto.DataType.Name(number)}")
    return dtype


def port_of(info: ValueInfoProto) -> Port:
    declared, around = info.type, []
    while (kind := declared.WhichOneof("value")) not in (None, "tensor_type"):
        if kind not in ("sequence_type", "optional_type", "map_type"):
            raise UnsupportedError(f"{info.name!r} is of a {kind}")
        around.append(kind.removesuffix("_type"))
        declared = getattr(
            getattr(declared, kind), "value_type" if kind == "map_type" else "elem_type"
        )
    tensor = declared.tensor_type
    dtype = element_type(tensor.elem_type, repr(info.name)) if tensor.elem_type else None
    shape = tuple(x.dim_value if x.dim_value > 0 else x.dim_param or "?" for x in tensor.shape.dim)
    return Port(info.name, dtype, shape if tensor.HasField("shape") else None, tuple(around))

"""Decoding image files."""

import io
from functools import partial

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import U8, Array
from onnxgrad.errors import DTypeError, UnsupportedError
from onnxgrad.onnx_io.definitions.operands import choice
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor

#: Those that ONNX lists. Some of pillow's other readers start outside programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def _decode(encoded: Array, pixel_format: str) -> list[Array]:
    try:
        from PIL import Image
    except ImportError as error:
        raise UnsupportedError("ImageDecoder needs pillow: pip install 'onnxgrad[data]'") from error
    grey = pixel_format == "Grayscale"
    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
            pixels = np.atleast_3d(np.array(image.convert("L" if grey else "RGB")))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        pixels = np.empty((0, 0, 1 if grey else 3), U8)  # ONNX asks for this, not for an error.
    return [pixels[..., ::-1] if pixel_format == "BGR" else pixels]


@onnx_op("ImageDecoder", 20, fixed=[0], host=True)
def decode_image(encoded: Tensor, *, pixel_format: str) -> Tensor:
    choice("pixel_format", pixel_format, "RGB", "BGR", "Grayscale")
    if encoded.dtype != U8:
        raise DTypeError(f"an encoded image is bytes, not {encoded.type}")
    return ops.on_host(partial(_decode, pixel_format=pixel_format), encoded)[0]

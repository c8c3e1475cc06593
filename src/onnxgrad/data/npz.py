"""NumPy's `.npz` files."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from onnxgrad.dtypes import BF16, F32, Array
from onnxgrad.errors import FileError, InputError
from onnxgrad.files import replacing


def read_npz(path: Path) -> dict[str, Array]:
    """Pickled objects are refused: reading them would run the file's code."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.namelist():
                with archive.open(entry) as file:
                    arrays[entry.removesuffix(".npy")] = np.lib.format.read_array(file)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(
            f"{path} is not a whole .npz file; make one with numpy.savez(path, name=array, ...)"
        ) from error
    except ValueError as error:
        raise InputError(f"{entry!r} in {path} is not an array of numbers: {error}") from error
    return arrays


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """Unlike `numpy.savez`, takes any names. The format has no bfloat16, so that is widened."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(
                    entry, array.astype(F32) if array.dtype == BF16 else array
                )

"""NumPy's `.npz` files."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from onnxgrad.dtypes import BF16, F32, STORAGE, Array
from onnxgrad.errors import FileError, InputError
from onnxgrad.files import replacing

_UNSPELLED = STORAGE | {BF16}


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
    """Unlike `numpy.savez`, takes any names. Types that the format lacks become float32."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                kind = str if array.dtype.hasobject else F32 if array.dtype in _UNSPELLED else None
                np.lib.format.write_array(entry, np.asarray(array, kind), allow_pickle=False)

"""Arrays that are made a piece at a time, and go to a temporary file if they grow large."""

import tempfile
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from onnxgrad.dtypes import U8, Array
from onnxgrad.errors import FileError

#: The most bytes of one array that are held in memory.
IN_MEMORY = 1 << 27


class Spool:
    """Joins arrays along their first axis. Bytes count as an array of them."""

    def __init__(self) -> None:
        self._pieces: list[Array] = []
        self._size = 0
        self._file: IO[bytes] | None = None

    def append(self, piece: Any) -> None:
        array = piece if isinstance(piece, np.ndarray) else np.frombuffer(piece, U8)
        self._pieces.append(array)
        self._size += array.nbytes
        if self._size > IN_MEMORY and not array.dtype.hasobject:
            try:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.writelines(x.tobytes() for x in self._pieces)
                self._file.flush()
            except OSError as error:
                raise FileError(
                    f"cannot keep the data in {tempfile.gettempdir()}: {error.strerror}; "
                    "set TMPDIR to a folder with more room"
                ) from error
            self._pieces = [array[:0].copy()]

    def joined(self) -> Array:
        if self._file is None:
            return np.concatenate(self._pieces) if len(self._pieces) > 1 else self._pieces[0]
        with self._file as file:  # The mapping keeps its contents.
            (form,) = self._pieces
            return np.asarray(np.memmap(file, form.dtype, "r")).reshape(-1, *form.shape[1:])


def spooled(pieces: Iterable[Any]) -> Array:
    spool = Spool()
    for piece in pieces:
        spool.append(piece)
    return spool.joined()

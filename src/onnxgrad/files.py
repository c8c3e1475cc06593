"""Writing a file so that a failure leaves the old one as it was."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from onnxgrad.errors import ArgumentError, FileError


def as_path(name: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"{name} is a path, not {path!r}")
    return Path(path)


def check_writable(path: Path) -> None:
    if os.path.isdir(path):
        raise FileError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(path.parent):
        raise FileError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise FileError(f"cannot write {path}: its folder is read-only")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes `path`'s place when the block ends well."""
    check_writable(path)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if os.path.exists(path):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)

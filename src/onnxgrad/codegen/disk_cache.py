"""Object code kept between processes. Any failure here costs a compilation and nothing more."""

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

LIMIT_BYTES = 256 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size
_SUFFIX = ".kernel"


def directory() -> Path:
    chosen = os.environ.get("ONNXGRAD_CACHE_DIR")
    return Path(chosen) if chosen else platformdirs.user_cache_path("onnxgrad")


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    path = directory() / (name + _SUFFIX)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # The least recently used go first.
    code = stored[_DIGEST_BYTES:]
    return code if stored[:_DIGEST_BYTES] == _digest(name, code) else None


def write(name: str, code: bytes) -> None:
    folder = directory()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _trim_once(folder)
        # A rename is atomic, so other processes see a whole file or none.
        with tempfile.NamedTemporaryFile(dir=folder, suffix=_SUFFIX, delete=False) as file:
            file.write(_digest(name, code) + code)
        os.replace(file.name, folder / (name + _SUFFIX))


def trim(folder: Path, limit: int) -> None:
    """Delete the least recently used kernels until the rest fit in `limit` bytes."""
    files = []
    for path in folder.glob("*" + _SUFFIX):
        with suppress(OSError):
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)


@cache
def _trim_once(folder: Path) -> None:
    trim(folder, LIMIT_BYTES)

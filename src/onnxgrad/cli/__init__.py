"""The `onnxgrad` command."""

import atexit
import gc

from onnxgrad.cli.app import main

# Modules, and whatever is left at the end, are not worth searching for garbage.
gc.freeze()
atexit.register(gc.freeze)

__all__ = ["main"]

"""The `onnxgrad` command."""

from onnxgrad.cli.app import main

__all__ = ["main"]

"""Adapting a loaded file: heads, adapters and dropout, added as nodes of its own graph."""

"""Runs the layer check. docs/internals/checking.md explains it."""

"""Runs the layer check. docs/internals/layer-check.md explains it."""

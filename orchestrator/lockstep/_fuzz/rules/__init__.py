"""Holds what the schemas say only in prose. An operator with no rule gets operands that broadcast with its first."""

from lockstep._fuzz.rules import elementwise, indexing, layers, quantized, shapes, signals, windows

__all__ = ["elementwise", "indexing", "layers", "quantized", "shapes", "signals", "windows"]

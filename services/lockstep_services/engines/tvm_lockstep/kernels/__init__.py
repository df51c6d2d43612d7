"""Writes kernels in TVM's low-level IR, with explicit vectors, for TVM to compile."""

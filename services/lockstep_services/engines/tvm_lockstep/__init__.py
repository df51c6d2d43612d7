"""Lockstep's own compiler. It takes TVM's importer and code generator, and has its own kernels."""

from lockstep_services.engines.tvm import environment

__all__ = ["environment"]

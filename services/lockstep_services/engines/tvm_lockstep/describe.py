"""A library that this compiler has made is one of TVM's."""

from lockstep_services.engines.tvm.describe import transform

__all__ = ["transform"]

"""An export needs only TVM's runtime."""

from lockstep_services.engines.tvm.standalone import load

__all__ = ["load"]

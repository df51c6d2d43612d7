"""An export needs only TVM's runtime."""

from lockstep_services.engines.tvm.standalone import run

__all__ = ["run"]

"""Keeps the names that engines written for version 0.1.0 import. New engines import `engine_api`."""

from lockstep_services.engine_api import Array, Build, Job, Operator, Runner, Unavailable, Unsupported, refusing
from lockstep_services.engine_api.adapter import TransformJob as Order
from lockstep_services.engine_api.adapter import last_line

__all__ = [
    "Array",
    "Build",
    "Job",
    "Operator",
    "Order",
    "Runner",
    "Unavailable",
    "Unsupported",
    "last_line",
    "refusing",
]

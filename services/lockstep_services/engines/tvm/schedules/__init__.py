"""Schedules the loops of TVM's own functions by rule, with TVM's schedule primitives. No operator is replaced."""

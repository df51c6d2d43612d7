"""Runs a model through Relay on a TVM that still has it (0.19 and earlier), and otherwise through Relax."""

import importlib.util

from lockstep_services.engines.tvm.standalone import load_cuda_runtime

__all__ = ["prepare"]

# This must come before TVM is imported.
load_cuda_runtime()

if importlib.util.find_spec("tvm.relay"):
    from lockstep_services.engines.tvm.relay.runner import prepare
else:
    from lockstep_services.engines.tvm.relax_builder import prepare

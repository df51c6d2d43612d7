"""Compiles a model with Lockstep's own kernels, and runs it in TVM's virtual machine."""

import importlib.util

from lockstep_services.engine_api import Job, Runner, Unsupported


def prepare(job: Job) -> Runner:
    if importlib.util.find_spec("tvm.relay"):
        raise Unsupported("Lockstep's compiler needs a TVM without Relay: the engine tvm runs this build")
    from lockstep_services.engines.tvm.relax_runner import LibraryRunner
    from lockstep_services.engines.tvm_lockstep.builder import KernelBuilder

    return LibraryRunner(job, KernelBuilder)

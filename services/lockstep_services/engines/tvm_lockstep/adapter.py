"""Compiles a model with Lockstep's own kernels, and runs it in TVM's virtual machine."""

from lockstep_services.engine_api import Job, Runner, Unsupported
from lockstep_services.engines.tvm_lockstep.runner import RuntimeRunner
from lockstep_services.engines.tvm_lockstep.standalone import tvm_folder

_ELSEWHERE = ("target", "tracker", "proxy", "server")


def prepare(job: Job) -> Runner:
    if (tvm_folder() / "relay").exists():
        raise Unsupported("Lockstep's compiler needs a TVM without Relay: the engine tvm runs this build")
    if job.options.keys().isdisjoint(_ELSEWHERE):
        return RuntimeRunner(job)
    from lockstep_services.engines.tvm.relax_runner import LibraryRunner
    from lockstep_services.engines.tvm_lockstep.builder import KernelBuilder

    return LibraryRunner(job, KernelBuilder)

"""Says whether a GPU and its driver suit an engine's pinned release."""

from collections.abc import Sequence

from lockstep._engines.backends import Backend
from lockstep_common.gpus import Gpu
from lockstep_common.manifest import CudaNeeds


def why_unsuitable(needs: CudaNeeds, gpu: Gpu) -> str:
    """Returns nothing if the engine can run there."""
    if gpu.driver_cuda < needs.version:
        remedy = f"install driver {needs.driver} or later"
        return f"it needs CUDA {needs.version}, and the driver has {gpu.driver_cuda}: {remedy}"
    if gpu.capability < needs.oldest_gpu:
        return f"it needs compute capability {needs.oldest_gpu} or later, and {gpu.name} has {gpu.capability}"
    return ""


def why_no_gpu(backend: Backend, present: Sequence[Gpu]) -> str:
    """Says why none of these GPUs will do. What another release or a user's own build needs is not known."""
    engine = backend.engine
    if not present:
        return "there is no NVIDIA GPU here"
    if not (engine and engine.cuda) or not backend.is_default_release:
        return ""
    return min(why_unsuitable(engine.cuda, gpu) for gpu in present)

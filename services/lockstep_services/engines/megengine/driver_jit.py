"""Keeps a GPU for which MegEngine has no machine code from costing every run its whole timeout."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from lockstep_common.gpus import gpus
from lockstep_services.engine_api import Job, Unavailable

# The wheel has machine code up to Turing.
_NEWEST_GPU = 7.5


@contextlib.contextmanager
def with_kernels_for_the_gpu(job: Job) -> Iterator[None]:
    """Lets the driver compile MegEngine's kernels only if asked, and notes when a model has run with them."""
    gpu = next(iter(gpus()), None) if job.device == "cuda" else None
    if not gpu or gpu.capability <= _NEWEST_GPU:
        yield
        return
    # Another driver compiles everything again.
    mark = Path(os.environ["CUDA_CACHE_PATH"], f"megengine-{gpu.capability}-{gpu.driver_cuda}")
    if not mark.exists():
        if not job.flag("jit"):
            remedy = "run once with -b megengine:jit --timeout 7200, and the driver keeps what it compiles"
            raise Unavailable(f"MegEngine has no code for {gpu.name}, and compiling it takes over 30 minutes: {remedy}")
        job.progress("the driver compiles MegEngine's kernels, which takes over 30 minutes")
    yield
    mark.parent.mkdir(parents=True, exist_ok=True)
    mark.touch()

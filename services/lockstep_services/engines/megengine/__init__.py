"""MegEngine reads these environment variables as it is imported."""

from lockstep_common.host import cpu_features
from lockstep_services.engine_api import Job


def environment(job: Job) -> dict[str, str]:
    # The MKL inside MegEngine gives AMD's CPUs, which alone have sse4a, its SSE kernels unless told otherwise.
    is_amd_with_avx2 = {"avx2", "fma", "sse4a"} <= cpu_features()
    cpu = f"multithread{job.threads}:0" if job.threads > 1 else "xpux"
    return {
        # A graph keeps the device that it was traced on.
        "MGE_DEFAULT_DEVICE": "gpu0" if job.device == "cuda" else cpu,
        "MGE_FASTRUN_CACHE_TYPE": "FILE",
        "MGE_FASTRUN_CACHE_DIR": str(job.cache / "fast-run"),
        **({"MKL_DEBUG_CPU_TYPE": "5"} if is_amd_with_avx2 and not job.flag("stock") else {}),
    }

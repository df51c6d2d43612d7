"""PyTorch reads these environment variables as it is imported."""

from lockstep_services.engine_api import Job


def environment(job: Job) -> dict[str, str]:
    # Inductor keeps its own cache, and locks it against other runs.
    return {"OMP_NUM_THREADS": str(job.threads), "TORCHINDUCTOR_CACHE_DIR": str(job.cache / "inductor")}

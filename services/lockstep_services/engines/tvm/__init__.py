"""TVM reads these environment variables as it is imported."""

import shlex
import sysconfig
from pathlib import Path

from lockstep_services.engine_api import Job


def environment(job: Job) -> dict[str, str]:
    # Left alone, the pool takes half the cores and binds to cores 0..n-1 whatever the cpuset.
    variables = {"TVM_NUM_THREADS": str(job.threads), "TVM_BIND_THREADS": "0"}
    # AutoTVM would otherwise download other people's tuning logs, and apply them.
    variables["TOPHUB_LOCATION"] = "NONE"
    # NVRTC needs CUDA's headers, which a GPU environment has from PyPI.
    for headers in Path(sysconfig.get_path("purelib")).glob("nvidia/cu[0-9]*/include"):
        variables["CUDA_PATH"] = str(headers.parent)
        variables["TVM_CUDA_NVRTC_EXTRA_OPTS"] = shlex.quote(f"-I{headers / 'cccl'}")
    return variables

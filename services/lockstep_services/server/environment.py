"""Decides which of the service's environment variables reach a worker.

Many variables change an engine's speed, and not that of all engines alike: thread counts, the allocator's thresholds,
preloaded libraries. They cannot all be known, so only those listed here or in the engine's manifest pass.
"""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase

from lockstep_proto._manifest import Variables
from lockstep_services.worker import allocator

_INHERITED = (
    *("LANG", "LANGUAGE", "LC_*", "TZ", "USER", "LOGNAME"),
    # Drivers, and the libraries of a user's own build, are found through these.
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_HOME", "CUDA_PATH", "NVIDIA_VISIBLE_DEVICES"),
    # Apple's compilers need these.
    *("DEVELOPER_DIR", "SDKROOT"),
    # A model's own code may download its weights.
    *("*_proxy", "*_PROXY", "SSL_CERT_*", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    # Old builds of OpenBLAS compute wrong results on some CPUs without these.
    *("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"),
)
# Even an image may not set these, which would give its engine other threads or packages than the rest.
_BLOCKED = ("PYTHON*", "OMP_*", "MKL_*", "KMP_*", "GOMP_*", "OPENBLAS_NUM*")


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def worker_variables(engine: Variables, *, in_container: bool, given: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Returns the variables that a worker starts with: the allocator's, those of `given` that pass, and the engine's.

    In a container all but the blocked ones pass. They are the image's own, and so belong to the build being tested.
    """
    inherited = (*_INHERITED, *engine.inherited, *given.get("LOCKSTEP_WORKER_ENV", "").replace(",", " ").split())
    blocked = (*_BLOCKED, *engine.blocked)
    passed = {
        name: value
        for name, value in given.items()
        if _matches(name, inherited) or (in_container and not _matches(name, blocked))
    }
    return allocator.VARIABLES | passed | engine.fixed

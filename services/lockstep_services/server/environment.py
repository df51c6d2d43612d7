"""Which of the service's environment variables reach a worker.

Many variables change an engine's speed, and not that of all engines alike: thread counts, the allocator's thresholds,
preloaded libraries. They cannot all be known, so only those that are listed here pass.
"""

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase

_PASSED = (
    *("LANG", "LANGUAGE", "LC_*", "TZ", "USER", "LOGNAME"),
    # Drivers, and the libraries of a user's own build, are found through these.
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "TVM_LIBRARY_PATH"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_HOME", "CUDA_PATH", "NVIDIA_VISIBLE_DEVICES"),
    # Cross-compiling needs these.
    *("TVM_IOS_*", "TVM_NDK_CC", "ANDROID_*", "DEVELOPER_DIR", "SDKROOT"),
    # A factory may download its weights.
    *("HF_*", "TORCH_HOME", "*_proxy", "*_PROXY", "SSL_CERT_*", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    # Old builds of OpenBLAS compute wrong results on some CPUs without these.
    *("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"),
)
# Even an image may not set these, which would give its engine other threads or packages than the rest.
_NEVER_FROM_AN_IMAGE = ("PYTHON*", "OMP_*", "MKL_*", "KMP_*", "GOMP_*", "OPENBLAS_NUM*", "TVM_*", "MGE_*", "MGB_*")


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def inherited_variables(*, in_container: bool, given: Mapping[str, str] = os.environ) -> dict[str, str]:
    """A container's variables are its image's own, and so belong to the build that is being tested."""
    passed = (*_PASSED, *given.get("LOCKSTEP_WORKER_ENV", "").replace(",", " ").split())
    return {
        name: value
        for name, value in given.items()
        if _matches(name, passed) or (in_container and not _matches(name, _NEVER_FROM_AN_IMAGE))
    }

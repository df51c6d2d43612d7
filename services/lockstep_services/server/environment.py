"""Decides which of the service's environment variables reach a worker.

Many variables change an engine's speed, and not that of all engines alike: thread counts, the allocator's thresholds,
preloaded libraries. They cannot all be known, so only those listed here or in the engine's manifest pass.
"""

import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from lockstep_common.manifest import Variables
from lockstep_services.worker import allocator

_INHERITED = (
    *("LANG", "LANGUAGE", "LC_*", "TZ", "USER", "LOGNAME"),
    # Drivers, and the libraries of a user's own build, are found through these.
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_HOME", "CUDA_PATH", "NVIDIA_VISIBLE_DEVICES"),
    # Apple's compilers need these.
    *("DEVELOPER_DIR", "SDKROOT"),
    # Old builds of OpenBLAS compute wrong results on some CPUs without these.
    *("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"),
)
# Even an image may not set these, which would give its engine other threads or packages than the rest.
_BLOCKED = ("PYTHON*", "OMP_*", "MKL_*", "KMP_*", "GOMP_*", "OPENBLAS_NUM*")
# A worker runs the model's code, so a variable with such a name reaches it only if it is named in full.
_CREDENTIALS = ("*TOKEN", "*SECRET*", "*PASSWORD*", "*_KEY", "*CREDENTIAL*")


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _holds_a_login(value: str) -> bool:
    """Says whether it is an address with a user or a password, as a proxy's or a mirror's may be."""
    return bool(re.match(r"\w+://[^/]*@|[^/@\s]+:[^/@\s]+@", value))


def worker_variables(engine: Variables, *, in_container: bool, given: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Returns the variables that a worker starts with: the allocator's, those of `given` that pass, and the engine's.

    In a container all but the blocked ones pass. They are the image's own, and so belong to the build being tested.
    """
    asked = given.get("LOCKSTEP_WORKER_ENV", "").replace(",", " ").split()
    inherited = (*_INHERITED, *engine.inherited, *asked)
    blocked = (*_BLOCKED, *engine.blocked)

    def passes(name: str, value: str) -> bool:
        if name in asked:
            return True
        if _matches(name.upper(), _CREDENTIALS) or _holds_a_login(value):
            return False
        return _matches(name, inherited) or (in_container and not _matches(name, blocked))

    passed = {name: value for name, value in given.items() if passes(name, value)}
    return allocator.VARIABLES | passed | engine.fixed

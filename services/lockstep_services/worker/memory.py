"""Measures a worker's peak memory."""

import contextlib
import ctypes
import gc
import resource
import sys
from pathlib import Path


def reset_peak() -> None:
    """Forgets what compiling took, so that a cached and an uncached build give the same figure."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def peak_rss_mb() -> float:
    if sys.platform == "linux":
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

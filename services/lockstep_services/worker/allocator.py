"""Fixes how glibc's allocator behaves in a worker, and varies where it puts buffers."""

import ctypes
import mmap
import random
import sys

# Left alone, glibc moves both thresholds whenever a large block is freed. Whether an engine took page faults in every
# call would then depend on what the worker had freed earlier. 32 MiB is as far as glibc itself would move the first.
MMAP_THRESHOLD, TRIM_THRESHOLD = 32 << 20, 2047 << 20
VARIABLES = {"MALLOC_MMAP_THRESHOLD_": str(MMAP_THRESHOLD), "MALLOC_TRIM_THRESHOLD_": str(TRIM_THRESHOLD)}
# Linux aligns large mappings to 2 MiB, so the mmap area needs a wider range than the heap.
_MOST_SHIFT_BYTES = (4 << 20, 128 << 20)
_mappings: list[mmap.mmap] = []


def shift_addresses() -> None:
    """Moves later allocations by a random amount, since every fork of a process would put them in the same places.

    The blocks are never touched, so they add nothing to the peak memory.
    """
    if sys.platform == "linux":
        sizes = [random.SystemRandom().randrange(1, most) for most in _MOST_SHIFT_BYTES]
        ctypes.CDLL(None).malloc(ctypes.c_size_t(sizes[0]))
        _mappings.append(mmap.mmap(-1, sizes[1], mmap.MAP_PRIVATE))

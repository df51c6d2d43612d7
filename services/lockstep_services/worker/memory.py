"""Measures a worker's memory."""

import contextlib
import ctypes
import gc
import mmap
import re
import resource
import sys
from collections.abc import Iterable
from pathlib import Path


def reset_peak() -> None:
    """Forgets what compiling took, so that a cached and an uncached build give the same figure."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def resident_file_pages() -> list[tuple[int, int]]:
    """Returns the address and the length of each run of pages of a library that this process has in memory."""
    runs, page = [], mmap.PAGESIZE
    with contextlib.suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
        for fields in map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines()):
            if fields[1].startswith(b"r-") and fields[4] != b"0":
                start, end = (int(address, 16) for address in fields[0].split(b"-"))
                pagemap.seek(start // page * 8)
                # Each page has 8 bytes, whose highest bit says that it is present.
                found = re.finditer(rb"[\x80-\xff]+", pagemap.read((end - start) // page * 8)[7::8])
                runs += [(start + run.start() * page, len(run[0]) * page) for run in found]
    return runs


def map_again(runs: Iterable[tuple[int, int]]) -> None:
    """Reads a byte of each page. A fork starts without them, and would seem to need less memory than a new process."""
    for address, length in runs:
        ctypes.cast(address, ctypes.POINTER(ctypes.c_char))[0 : length : mmap.PAGESIZE]


def peak_rss_mb() -> float:
    if sys.platform == "linux":
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def resident_mb(*, collects_garbage: bool = False) -> float:
    """Returns the resident memory that no file holds, or 0 if that is unknown."""
    if collects_garbage:
        gc.collect()
    with contextlib.suppress(OSError):
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
        return (resident - shared) * mmap.PAGESIZE / 2**20
    return 0

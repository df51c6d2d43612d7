"""Ties a worker or a template to the process that started it, and to its CPUs."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Has the kernel end this process with its parent, since a paused worker would not notice that by itself."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def die_first_without_memory() -> None:
    """Has the kernel end the engine when memory runs out, and not the run that reports it."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def move_to_cpus(cpus: Sequence[int]) -> None:
    """Holds every thread of this process to these CPUs, if any are given."""
    for task in Path("/proc/self/task").glob("*") if cpus else ():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(task.name), cpus)

"""Ties a worker to its CPUs, and makes it the first to end when memory runs out."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

_WATCHED_S = 0.1


def die_first_without_memory() -> None:
    """Has the kernel end the engine when memory runs out, and not the run that reports it."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def move_to_cpus(cpus: Sequence[int]) -> None:
    """Holds every thread of this process to these CPUs, if any are given."""
    for task in Path("/proc/self/task").glob("*") if cpus else ():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(task.name), cpus)


def _cpu_ns(thread: int) -> int:
    # This is Linux's number for the clock of a thread's CPU time.
    with contextlib.suppress(OSError):
        return time.clock_gettime_ns(~thread << 3 | 6)
    return 0


def spread_threads(run: Callable[[], None], cpus: Sequence[int]) -> None:
    """Gives each of the threads that `run` keeps busiest a CPU of its own, where the kernel would not."""
    threads = [int(task.name) for task in Path("/proc/self/task").iterdir()]
    before = {thread: _cpu_ns(thread) for thread in threads}
    until = time.monotonic() + _WATCHED_S
    while time.monotonic() < until:
        run()
    # Of those that got no turn yet, the newest are the likeliest to be the engine's.
    threads.sort(key=lambda thread: (before[thread] - _cpu_ns(thread), -thread))
    for thread, cpu in zip(threads, itertools.cycle(cpus)):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, [cpu])

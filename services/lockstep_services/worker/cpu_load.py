"""Measures what else ran on a worker's CPUs while it was timed."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CpuTimes:
    """Holds seconds since some fixed moment: elapsed, used by other processes, and stolen by the hypervisor."""

    wall: float
    others: float
    stolen: float


def cpu_times(cpus: Sequence[int]) -> CpuTimes:
    """Returns the times of this worker's CPUs.

    The kernel counts in ticks, so only a sum over many rounds means much.
    """
    try:
        rows = [line.split() for line in Path("/proc/stat").read_text().splitlines() if line.startswith("cpu")]
    except OSError:
        return CpuTimes(0, 0, 0)
    names = {f"cpu{number}" for number in cpus}
    ours = [list(map(int, row[1:9])) for row in rows if row[0] in names]
    tick_s = 1 / os.sysconf("SC_CLK_TCK")
    # Busy time is sampled at each tick, and idle time is exact.
    idle = tick_s * sum(ticks[3] + ticks[4] for ticks in ours)
    stolen, wall = tick_s * sum(ticks[7] for ticks in ours), time.monotonic()
    return CpuTimes(wall, len(ours) * wall - idle - stolen - time.process_time(), stolen)

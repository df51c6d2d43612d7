"""Describes what this process can see of its machine, for the Host message."""

import hashlib
import math
import platform
from typing import Any

from lockstep_common.cgroups import cpu_quota, memory_left
from lockstep_common.system_files import read
from lockstep_common.topology import cpuset, one_cpu_per_core

_INSTRUCTION_SETS = ("ssse3", "sse4_", "avx", "fma", "f16c", "bmi", "amx_", "asimd", "sve", "i8mm", "bf16")


def _cpuinfo(*keys: str) -> str:
    for line in read("/proc/cpuinfo").splitlines():
        key, _, value = line.partition(":")
        if key.strip() in keys:
            return value.strip()
    return ""


def cpu_name() -> str:
    return _cpuinfo("model name", "Model", "CPU part") or platform.machine()


def cpu_features() -> frozenset[str]:
    return frozenset(_cpuinfo("flags", "Features").split())


def instruction_sets() -> list[str]:
    """Returns those of this CPU's features that a compiler may use in numerical code."""
    return sorted(name for name in cpu_features() if name.startswith(_INSTRUCTION_SETS))


def available_mb() -> float:
    """Returns the memory that is left on the machine and in this process's container, or 0 if that is unknown."""
    left = [1024 * int(line.split()[1]) for line in read("/proc/meminfo").splitlines() if "MemAvailable" in line]
    return min([*left, *memory_left()], default=0) / 2**20


def describe_host() -> dict[str, Any]:
    quota = cpu_quota()
    cores = len(one_cpu_per_core())
    boot = read("/proc/sys/kernel/random/boot_id") or platform.node()
    return {
        "cpu": cpu_name(),
        "architecture": platform.machine(),
        "kernel": f"{platform.system()} {platform.release()}",
        "cpuset": cpuset(),
        "cores": min(cores, max(1, math.floor(quota))) if quota else cores,
        "cpu_quota": quota,
        "machine_id": hashlib.sha256(boot.encode()).hexdigest()[:12],
    }

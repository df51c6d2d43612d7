"""Describes what this process can see of its machine, for the Host message."""

import hashlib
import math
import os
import platform
from pathlib import Path
from typing import Any


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _cpuinfo(*keys: str) -> str:
    for line in _read("/proc/cpuinfo").splitlines():
        key, _, value = line.partition(":")
        if key.strip() in keys:
            return value.strip()
    return ""


def cpu_name() -> str:
    return _cpuinfo("model name", "Model", "CPU part") or platform.machine()


def cpu_features() -> frozenset[str]:
    return frozenset(_cpuinfo("flags", "Features").split())


def cpuset() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def one_cpu_per_core() -> list[int]:
    cores: dict[str, int] = {}
    for cpu in cpuset():
        siblings = _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), cpu)
    return list(cores.values())


def cpus_for(threads: int) -> list[int]:
    """Returns the CPUs for a worker. They are the same for every engine, and whole cores come before hyperthreads."""
    first = one_cpu_per_core()
    return sorted((first + [cpu for cpu in cpuset() if cpu not in first])[:threads])


def cpu_quota() -> float:
    """Returns the tightest cgroup limit above this process, in CPUs, or 0 if there is none."""
    limits = []
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for folder in (Path(group), *Path(group).parents):
            v1 = f"/sys/fs/cgroup/cpu{folder}/cpu.cfs_"
            v2 = f"/sys/fs/cgroup{folder}/cpu.max"
            words = _read(v2).split() or [_read(v1 + "quota_us"), _read(v1 + "period_us")]
            if all(word.isdigit() for word in words):
                limits.append(int(words[0]) / int(words[1]))
    return min(limits, default=0.0)


def available_mb() -> float:
    """Returns the memory that is left on the machine and in this process's container, or 0 if that is unknown."""
    left = [1024 * int(line.split()[1]) for line in _read("/proc/meminfo").splitlines() if "MemAvailable" in line]
    if (limit := _read("/sys/fs/cgroup/memory.max")).isdigit():
        used = dict(line.split() for line in _read("/sys/fs/cgroup/memory.stat").splitlines())
        left.append(max(int(limit) - int(used.get("anon", 0)), 1))
    return min(left, default=0) / 2**20


def describe_host() -> dict[str, Any]:
    quota = cpu_quota()
    cores = len(one_cpu_per_core())
    boot = _read("/proc/sys/kernel/random/boot_id") or platform.node()
    return {
        "cpu": cpu_name(),
        "architecture": platform.machine(),
        "kernel": f"{platform.system()} {platform.release()}",
        "cpuset": cpuset(),
        "cores": min(cores, max(1, math.floor(quota))) if quota else cores,
        "cpu_quota": quota,
        "machine_id": hashlib.sha256(boot.encode()).hexdigest()[:12],
    }

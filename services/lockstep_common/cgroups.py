"""Finds the limits that control groups put on this process, under version 1 or 2."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from lockstep_common.system_files import read


def _folders(controller: str) -> Iterator[str]:
    """Yields the folder of this process's group and of each above it, since any of them may hold the limit."""
    for line in read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = f"/sys/fs/cgroup/{controller}" if controllers else "/sys/fs/cgroup"
            yield from (f"{mount}{folder}" for folder in (PurePosixPath(group), *PurePosixPath(group).parents))


def cpu_quota() -> float:
    """Returns the tightest limit in CPUs, or 0 if there is none."""
    limits = []
    for folder in _folders("cpu"):
        words = read(f"{folder}/cpu.max").split() or [
            read(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if all(word.isdigit() for word in words):
            limits.append(int(words[0]) / int(words[1]))
    return min(limits, default=0.0)


def memory_left() -> Iterator[int]:
    """Yields the bytes that are left under each limit. Cached files give way, and so do not count as used."""
    for folder in _folders("memory"):
        used = dict(line.split() for line in read(f"{folder}/memory.stat").splitlines())
        taken = sum(
            int(used.get(name, 0)) for name in ("anon", "total_rss", "total_shmem" if "rss" in used else "shmem")
        )
        limits = (read(f"{folder}/memory.{name}") for name in ("max", "high", "limit_in_bytes"))
        yield from (max(int(limit) - taken, 1) for limit in limits if limit.isdigit())

"""Chooses CPUs by the machine's layout, as the kernel describes it. Their numbers say nothing of that."""

import os
from collections import Counter

from lockstep_common.system_files import read, read_numbers

_CPU = "/sys/devices/system/cpu"
# A core with less than this share of the largest capacity is a small one.
_SMALL_CAPACITY = 0.8


def cpuset() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def isolated_cpus() -> list[int]:
    """Returns the CPUs between which the kernel moves no thread by itself."""
    return read_numbers(f"{_CPU}/isolated")


def one_cpu_per_core() -> list[int]:
    cores: dict[str, int] = {}
    for cpu in cpuset():
        siblings = read(f"{_CPU}/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), cpu)
    return list(cores.values())


def _small_cores(cpus: list[int]) -> set[int]:
    """Returns Intel's efficiency cores, or Arm's little ones."""
    capacities = {cpu: int(read(f"{_CPU}/cpu{cpu}/cpu_capacity") or 0) for cpu in cpus}
    limit = _SMALL_CAPACITY * max(capacities.values())
    return {*read_numbers("/sys/devices/cpu_atom/cpus"), *(cpu for cpu in cpus if capacities[cpu] < limit)}


def _nearest_first(cpus: list[int]) -> list[int]:
    """Keeps together the CPUs of a socket, then of a memory node, then of a last cache. Larger groups come first."""
    nodes = read_numbers("/sys/devices/system/node/online")
    node_of = {cpu: node for node in nodes for cpu in read_numbers(f"/sys/devices/system/node/node{node}/cpulist")}

    def groups(cpu: int) -> list[object]:
        socket = read(f"{_CPU}/cpu{cpu}/topology/physical_package_id")
        cache = read(f"{_CPU}/cpu{cpu}/cache/index3/shared_cpu_list")
        return [socket, (socket, node_of.get(cpu)), (socket, node_of.get(cpu), cache)]

    places = {cpu: groups(cpu) for cpu in cpus}
    sizes = Counter(group for place in places.values() for group in place)
    ranks = {group: rank for rank, (group, _) in enumerate(sizes.most_common())}
    return sorted(cpus, key=lambda cpu: [ranks[group] for group in places[cpu]])


def cpus_for(threads: int) -> list[int]:
    """Returns the CPUs for a worker, neighbours side by side. They are the same for every engine.

    Large cores come before small ones, and all whole cores before any hyperthread.
    """
    cores = one_cpu_per_core()
    small = _small_cores(cores)
    tiers = (
        [cpu for cpu in cores if cpu not in small],
        [cpu for cpu in cores if cpu in small],
        [cpu for cpu in cpuset() if cpu not in cores],
    )
    return [cpu for tier in tiers for cpu in _nearest_first(tier)][:threads]

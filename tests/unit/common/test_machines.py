import os

import pytest

from lockstep_common import system_files
from lockstep_common.cgroups import cpu_quota
from lockstep_common.host import available_mb
from lockstep_common.topology import cpus_for, isolated_cpus
from machines import LAYOUTS, write_files, write_layout

GB = 1 << 30


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(system_files, "ROOT", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("layout", "allowed", "wanted"),
    [
        ("alternating sockets", None, [0, 2, 4, 6]),
        ("alternating sockets", None, [*range(0, 32, 2), 1, 3]),
        ("alternating sockets", None, [*range(0, 32, 2), *range(1, 32, 2), 32, 34]),
        ("alternating sockets", [0, 1, 3, 5, 33], [1, 3, 5, 0, 33]),
        ("consecutive sockets", None, [0, 1, 2, 3]),
        ("consecutive sockets", range(14, 24), [16, 17, 18, 19]),
        ("epyc", range(6, 16), [8, 9, 10, 11]),
        ("alder lake", None, [*range(0, 16, 2), 16, 17]),
        ("big.LITTLE", None, [4, 5, 6, 7, 0]),
    ],
)
def test_a_worker_gets_large_whole_cores_that_lie_together(root, monkeypatch, layout, allowed, wanted):
    write_layout(root, LAYOUTS[layout])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed or range(len(LAYOUTS[layout]))))
    assert cpus_for(len(wanted)) == wanted


def test_a_machine_that_shows_no_layout_goes_by_number(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5, 2, 3})
    assert cpus_for(2) == [2, 3]


@pytest.mark.parametrize(("text", "cpus"), [("", []), ("2-4,9", [2, 3, 4, 9]), ("(null)", [])])
def test_isolated_cpus(root, text, cpus):
    write_files(root, {"sys/devices/system/cpu/isolated": text})
    assert isolated_cpus() == cpus


VERSION_2 = {
    "proc/self/cgroup": "0::/user.slice/job.scope",
    "sys/fs/cgroup/user.slice/memory.max": 8 * GB,
    "sys/fs/cgroup/user.slice/memory.stat": f"anon {2 * GB}\nfile {4 * GB}\nshmem {GB}",
    "sys/fs/cgroup/user.slice/job.scope/memory.max": "max",
    "sys/fs/cgroup/user.slice/job.scope/cpu.max": "150000 100000",
}
VERSION_1 = {
    "proc/self/cgroup": "9:memory:/slurm/job_7\n4:cpu,cpuacct:/slurm/job_7\n1:name=systemd:/other",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
    "sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes": 8 * GB,
    "sys/fs/cgroup/memory/slurm/job_7/memory.stat": f"rss 5\nshmem 7\ntotal_rss {2 * GB}\ntotal_shmem {GB}",
    "sys/fs/cgroup/cpu/slurm/cpu.cfs_quota_us": 150000,
    "sys/fs/cgroup/cpu/slurm/cpu.cfs_period_us": 100000,
}
# A container under version 1 is told the host's path, and has its own group mounted at the top.
CONTAINER = {name.replace("/slurm/job_7", "").replace("/slurm", ""): text for name, text in VERSION_1.items()}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1, CONTAINER], ids=["v2", "v1", "container"])
def test_the_limits_of_every_group_above_the_process_count(root, files):
    write_files(root, {"proc/meminfo": "MemTotal: 263000000 kB\nMemAvailable: 250000000 kB", **files})
    assert available_mb() == 5 * 1024
    assert cpu_quota() == 1.5

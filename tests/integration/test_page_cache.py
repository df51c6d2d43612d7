"""A library that was just installed takes no more of a worker's memory than an old one."""

import mmap
import resource
import subprocess
import sys

import pytest

from lockstep_services.worker.page_cache import evict_libraries_once

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="this is about Linux's page cache")


def comes_from_the_disk(library):
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
        assert mapped[0] == 1
        return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt > before


def install(library):
    library.parent.mkdir(parents=True)
    library.write_bytes(b"\1" * 2**22)
    return library


def test_libraries_are_evicted_once_after_each_installation(tmp_path):
    if b"tmpfs" in subprocess.check_output(["stat", "--file-system", "--format=%T", tmp_path]):
        pytest.skip("the temporary folder has no disk")
    packages, records = tmp_path / "packages", tmp_path / "records"
    library = install(packages / "engine" / "libengine.so.1")
    assert not comes_from_the_disk(library)
    evict_libraries_once(packages, records)
    assert comes_from_the_disk(library)
    evict_libraries_once(packages, records)
    assert not comes_from_the_disk(library)
    added = install(packages / "plugin" / "libplugin.so")
    evict_libraries_once(packages, records)
    assert comes_from_the_disk(added)

"""Keeps the way an engine's libraries got into Linux's page cache out of its peak memory.

A file that was just written or copied is cached in pieces of up to 2 MB, and touching one byte makes a whole piece
resident. A release that was just installed would so seem to need a third more memory than the one beside it.
"""

import contextlib
import fcntl
import hashlib
import os
from pathlib import Path


def _evict(library: Path) -> None:
    with contextlib.suppress(OSError), library.open("rb", buffering=0) as file:
        # Pages that are not on the disk yet would stay.
        with contextlib.suppress(OSError):
            os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def evict_libraries_once(packages: Path, records: Path) -> None:
    """Drops the libraries in `packages` from the page cache, once after each installation and each boot."""
    with contextlib.suppress(OSError):
        state = f"{packages.stat().st_ctime_ns} {Path('/proc/sys/kernel/random/boot_id').read_text()}"
        records.mkdir(parents=True, exist_ok=True)
        with (records / hashlib.sha256(bytes(packages)).hexdigest()).open("a+") as record:
            # No other process may map the libraries meanwhile, since mapped pages stay too.
            fcntl.flock(record, fcntl.LOCK_EX)
            record.seek(0)
            if record.read() == state:
                return
            for library in packages.rglob("*.so*"):
                _evict(library)
            record.truncate(0)
            record.write(state)

"""Both ends of the wire use these helpers to verify, lock and evict cache entries."""

import contextlib
import fcntl
import itertools
import json
import math
import os
import re
import shutil
import threading
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO

SEAL = ".complete"
_DEFAULT_GB = 20.0
# An environment has tens of thousands of files, and checking them would slow every start.
_MAX_FILES_CHECKED = 200
# Reading all of a large model would slow every start too.
_BLOCKS_CHECKED = 256
_BLOCK_BYTES = 4096


def _files(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _state(file: Path) -> list[int]:
    """Returns a file's size, and a checksum of blocks from all over it. A small file is read whole."""
    size = file.lstat().st_size
    checksum = 0
    if not file.is_symlink():
        with file.open("rb", buffering=0) as opened:
            starts = {*range(0, size, max(size // _BLOCKS_CHECKED, _BLOCK_BYTES)), max(size - _BLOCK_BYTES, 0)}
            for start in sorted(starts):
                checksum = zlib.crc32(os.pread(opened.fileno(), _BLOCK_BYTES, start), checksum)
    return [size, checksum]


def seal(folder: Path) -> None:
    """Marks an entry as complete, and records the state of its files for `is_whole`."""
    files = list(itertools.islice(_files(folder), _MAX_FILES_CHECKED + 1))
    checked = files if len(files) <= _MAX_FILES_CHECKED else []
    states = {str(file.relative_to(folder)): _state(file) for file in checked if file.name != SEAL}
    (folder / SEAL).write_text(json.dumps(states), encoding="utf-8")


def is_whole(folder: Path) -> bool:
    """Says whether an entry was sealed and has lost nothing since. A power cut may shorten a file, or zero it."""
    try:
        states = json.loads((folder / SEAL).read_bytes())
        return all(_state(folder / name) == state for name, state in states.items())
    except (OSError, ValueError):
        return False


def mark_used(entry: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(entry)


def limit_bytes() -> float:
    """Returns the cache's size limit. Raises ValueError if the setting is not a size."""
    text = os.environ.get("LOCKSTEP_CACHE_GB") or str(_DEFAULT_GB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return float(text) * 1e9
    raise ValueError(f"LOCKSTEP_CACHE_GB is a number of gigabytes, not {text!r}")


def size_of(folder: Path) -> int:
    return sum(file.lstat().st_size for file in _files(folder))


def entries(folder: Path) -> list[Path]:
    """Returns the cache entries in a folder.

    They are recognised by the hash that ends their names, since a user may keep other things in the same folder.
    """
    return [
        x for x in folder.glob("*") if re.search("(^|-)[0-9a-f]{12,}$", x.name) and x.is_dir() and not x.is_symlink()
    ]


def trim(folder: Path, kept: Collection[Path] = ()) -> None:
    """Removes the least recently used entries until the rest are within the limit."""
    remaining = limit_bytes()
    for entry in sorted(entries(folder), key=lambda entry: -entry.stat().st_mtime):
        remaining -= size_of(entry)
        if remaining < 0 and entry not in kept:
            (entry / SEAL).unlink(missing_ok=True)
            shutil.rmtree(entry)


class CacheLock:
    """Lets any number of processes use a cache at once, and only the last to leave remove anything."""

    def __init__(self) -> None:
        self._lock: IO[bytes] | None = None
        # A second thread must not go on while the first still waits for another process to finish tidying.
        self._entering = threading.Lock()

    def enter(self, folder: Path) -> None:
        # A cache that cannot be written cannot grow either.
        with contextlib.suppress(OSError), self._entering:
            if not self._lock:
                folder.mkdir(parents=True, exist_ok=True)
                self._lock = (folder / "in-use").open("ab")
                fcntl.flock(self._lock, fcntl.LOCK_SH)

    def leave(self, tidy: Callable[[], None]) -> None:
        """Releases the lock, and calls `tidy` if no other process is using the cache."""
        lock, self._lock = self._lock, None
        if lock:
            with contextlib.suppress(OSError), lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                tidy()

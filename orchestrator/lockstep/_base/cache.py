"""Manages the cache, where Lockstep keeps what it builds."""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from lockstep._base.errors import UsageError
from lockstep_common.cache_entries import (
    SEAL,
    CacheLock,
    entries,
    is_whole,
    limit_bytes,
    mark_used,
    seal,
    size_of,
    trim,
)

# This starts the name of every folder in `staging_root`.
STAGED = "lockstep-"
CONTAINER_ENVIRONMENTS = "container-environments"
_GROWN = "grown-"
# A program may change LOCKSTEP_CACHE as it runs, and must tidy only a cache whose lock it holds.
_cache_locks: dict[Path, CacheLock] = {}
# These are the entries that this process has used.
_used: set[Path] = set()


def cache_root() -> Path:
    return Path(os.environ.get("LOCKSTEP_CACHE") or platformdirs.user_cache_dir("lockstep")).absolute()


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:12]


def _hold_cache() -> None:
    try:
        limit_bytes()
    except ValueError as error:
        raise UsageError(str(error)) from None
    _cache_locks.setdefault(cache_root(), CacheLock()).enter(cache_root() / "locks")


def _tidy(root: Path) -> None:
    """Trims the cache. No other run is going on, so whatever is unfinished was left by one that was killed."""
    for left in root.glob(f"staging/{STAGED}*"):
        shutil.rmtree(left, ignore_errors=True)
    marks = [*root.glob(f"locks/{_GROWN}*")]
    grown = {root / mark.name.removeprefix(_GROWN) for mark in marks}
    for mark in marks:
        mark.unlink()
    for folder in grown & {root / "models", root / "environments", root / CONTAINER_ENVIRONMENTS}:
        for entry in entries(folder):
            if not (entry / SEAL).exists():
                shutil.rmtree(entry)
        trim(folder, _used)
    # Environments hold hard links to these, and so lose nothing.
    downloads = [root / "packages" / installer for installer in ("uv", "conda")]
    if root / "packages" in grown and sum(map(size_of, downloads)) > limit_bytes():
        for folder in downloads:
            shutil.rmtree(folder, ignore_errors=True)


@atexit.register
def release_cache() -> None:
    """Releases this process's hold on the cache. If no other process holds it, it is brought within its limit."""
    for root, lock in [*_cache_locks.items()]:
        lock.leave(functools.partial(_tidy, root))
    _used.clear()


def note_growth(folder: Path) -> None:
    """Marks a folder as grown, so that the last run to release the cache trims it."""
    _hold_cache()
    (cache_root() / "locks" / f"{_GROWN}{folder.name}").touch()


def staging_root() -> Path:
    _hold_cache()
    (cache_root() / "staging").mkdir(parents=True, exist_ok=True)
    return cache_root() / "staging"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a temporary folder in the cache, where the next run removes it if this one is killed."""
    with tempfile.TemporaryDirectory(prefix=STAGED, dir=staging_root()) as folder:
        yield Path(folder)


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    """Keeps two runs from building the same thing at once."""
    import filelock

    (cache_root() / "locks").mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache_root() / "locks" / name):
        yield


def is_built(folder: Path) -> bool:
    return is_whole(folder)


def build_once(folder: Path, build: Callable[[Path], object]) -> Path:
    """Builds in place, since an environment cannot be moved. A half-built folder is started again."""
    _hold_cache()
    if not is_built(folder):
        with locked(folder.name):
            if not is_built(folder):
                note_growth(folder.parent)
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                try:
                    build(folder)
                    seal(folder)
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
    mark_used(folder)
    _used.add(folder)
    return folder


def cached_file(entry: str, name: str, make: Callable[[], bytes]) -> Path:
    """Returns the one file of an entry among the cached models. `make` gives its content the first time."""
    return build_once(cache_root() / "models" / entry, lambda folder: (folder / name).write_bytes(make())) / name

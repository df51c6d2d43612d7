"""Keeps the environments that containers use, in the form in which they are mounted or copied into an image."""

import os
import shutil
import stat
from collections.abc import Callable
from pathlib import Path

from lockstep._base.cache import CONTAINER_ENVIRONMENTS, build_once, cache_root

# Bytecode is kept in the cache volume instead. Conda's records name the channel's address, and pip's a wheel's path.
_LEFT_OUT = ("__pycache__", "conda-meta", "direct_url.json")


def mountable_root() -> Path:
    return cache_root() / CONTAINER_ENVIRONMENTS


def readable_mode(mode: int) -> int:
    """Adds what a container's user needs, who owns none of the files."""
    return mode | (0o555 if mode & stat.S_IXUSR else 0o444)


def _make_readable(path: Path) -> None:
    mode = path.lstat().st_mode
    if not stat.S_ISLNK(mode) and readable_mode(mode) != mode:
        path.chmod(stat.S_IMODE(readable_mode(mode)))


def _prepare(folder: Path) -> None:
    _make_readable(folder)
    with os.scandir(folder) as scan:
        entries = [(Path(entry), entry.is_dir(follow_symlinks=False)) for entry in scan]
    for path, is_folder in entries:
        if path.name in _LEFT_OUT:
            (shutil.rmtree if is_folder else os.unlink)(path)
        else:
            (_prepare if is_folder else _make_readable)(path)


def mountable_folder(key: str) -> Path:
    # The name differs from that of the local launcher's environment, since it also names the lock.
    return mountable_root() / f"for-{key}"


def mountable_environment(key: str, fill: Callable[[Path], None]) -> Path:
    """Returns the environment's folder, which is not trimmed from the cache while this process runs."""

    def build(folder: Path) -> None:
        fill(folder)
        _prepare(folder)

    return build_once(mountable_folder(key), build)

"""Remembers that a probe of Docker has passed, since each one starts a container."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lockstep._base.cache import cache_root, fingerprint
from lockstep_common.host import describe_host


def passes_once(name: str, daemon: Mapping[str, Any], namespace: str, probe: Callable[[], bool]) -> bool:
    """Runs the probe, unless it has passed with this daemon and cache, in this boot and this kind of namespace."""
    link = Path("/proc/self/ns", namespace)
    setting = [describe_host()["machine_id"], link.is_symlink() and link.readlink(), os.getenv("DOCKER_HOST")]
    mark, key = cache_root() / "locks" / name, fingerprint(daemon.get("ID"), setting, cache_root())
    if mark.is_file() and mark.read_text() == key:
        return True
    if not probe():
        return False
    with contextlib.suppress(OSError):
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.write_text(key)
    return True

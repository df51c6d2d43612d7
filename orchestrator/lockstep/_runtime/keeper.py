"""Keeps services running from one run to the next, since starting them takes longer than a small model's run."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from lockstep._engines.backends import Backend
from lockstep._runtime.launchers.choice import Launcher

if TYPE_CHECKING:
    from lockstep._runtime.endpoints import Endpoint

# An idle service holds its engine's imports in memory, so only this many wait for the next run.
_MOST_IDLE = 12


class Keeper:
    """Holds idle services, each under a key that says what it can stand in for."""

    def __init__(self) -> None:
        # These are keyed by the launcher that was asked for. Docker's takes long to check its daemon.
        self.launchers: dict[str | None, Launcher] = {}
        self._idle: list[tuple[Hashable, Endpoint]] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def keeps(self, launcher: Launcher, backend: Backend) -> bool:
        return True

    def take(self, key: Hashable) -> Endpoint | None:
        """Returns an idle service that is still alive, if there is one."""
        while True:
            with self._lock:
                if not (found := next((one for one in reversed(self._idle) if one[0] == key), None)):
                    return None
                self._idle.remove(found)
            if not found[1].how_it_ended(0):
                return found[1]
            found[1].stop()

    def give_back(self, key: Hashable, endpoint: Endpoint) -> None:
        with self._lock:
            self._idle.append((key, endpoint))
        self._stop_all_but(0 if self._is_closed else _MOST_IDLE)

    def close(self) -> None:
        self._is_closed = True
        self._stop_all_but(0)

    def _stop_all_but(self, count: int) -> None:
        with self._lock:
            surplus = [self._idle.pop(0) for _ in range(len(self._idle) - count)]
        for _, endpoint in surplus:
            endpoint.stop()


_active: list[Keeper] = []
# The services belong to the parent.
os.register_at_fork(after_in_child=_active.clear)


def active_keeper() -> Keeper | None:
    return _active[0] if _active else None


@contextlib.contextmanager
def keeping(keeper: Keeper) -> Iterator[None]:
    """Has every pool of this process use the keeper during the block. In nested blocks, the outermost one counts."""
    _active.append(keeper)
    try:
        yield
    finally:
        if keeper in _active:
            _active.remove(keeper)
            keeper.close()

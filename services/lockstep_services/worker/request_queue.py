"""Lets the instances of a model share one queue of requests, with no process in between that would need a CPU."""

import contextlib
import fcntl
import mmap
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

_JOINED, _START_NS, _NEXT = range(3)
_POLL_S = 0.0002


class RequestQueue(contextlib.ExitStack):
    """Holds the times at which requests arrive. A file holds the shared clock's start and the next free request."""

    def __init__(self, file: Path, arrivals_ms: Sequence[float]) -> None:
        super().__init__()
        self._arrivals_ms, self._file = arrivals_ms, os.open(file, os.O_RDWR | os.O_CREAT)
        self.callback(os.close, self._file)
        os.ftruncate(self._file, mmap.PAGESIZE)
        self._shared = memoryview(mmap.mmap(self._file, mmap.PAGESIZE)).cast("q")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def start_with(self, instances: int) -> None:
        """Returns once all instances have called it. The clock starts then."""
        with self._locked():
            self._shared[_JOINED] += 1
            if self._shared[_JOINED] == instances:
                self._shared[_START_NS] = time.monotonic_ns()
        while not self._shared[_START_NS]:
            time.sleep(_POLL_S)

    def now_ms(self) -> float:
        return (time.monotonic_ns() - self._shared[_START_NS]) / 1e6

    def wait_until(self, moment_ms: float) -> None:
        if (left_ms := moment_ms - self.now_ms()) > 0:
            time.sleep(left_ms / 1000)

    def _claim(self, most: int, until_ms: float) -> range:
        with self._locked():
            first = end = self._shared[_NEXT]
            while end < min(first + most, len(self._arrivals_ms)) and self._arrivals_ms[end] <= until_ms:
                end += 1
            self._shared[_NEXT] = end
        return range(first, end)

    def take(self, batch_size: int) -> list[int]:
        """Waits for the next request, and returns it with those that have arrived by then. None are left if empty."""
        if taken := [*self._claim(1, float("inf"))]:
            self.wait_until(self._arrivals_ms[taken[0]])
            taken += self._claim(batch_size - 1, self.now_ms()) if batch_size > 1 else ()
        return taken

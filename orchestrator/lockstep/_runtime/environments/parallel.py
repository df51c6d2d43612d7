"""Runs builds in threads, and cancels them when whoever waits for them fails or is interrupted."""

import contextlib
import contextvars
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence

# More installers than this would only compete for the network and the disk.
_AT_ONCE = 4
# An installer ends at once. A build inside Docker does not, and is not waited for.
_CANCEL_WAIT_S = 2.0
_cancelled: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("cancelled", default=None)


class Cancelled(BaseException):
    """Ends a build whose result is no longer wanted."""


def raise_if_cancelled() -> None:
    if (event := _cancelled.get()) and event.is_set():
        raise Cancelled


@contextlib.contextmanager
def in_background(builds: Sequence[Callable[[], object]]) -> Iterator[Callable[[], None]]:
    """Yields a function that cancels the builds. The block ends when they all have, and raises their first error."""
    cancelled, errors, waiting = threading.Event(), list[BaseException](), queue.SimpleQueue[Callable[[], object]]()
    for build in builds:
        waiting.put(build)

    def work() -> None:
        _cancelled.set(cancelled)
        try:
            while not cancelled.is_set():
                waiting.get_nowait()()
        except (queue.Empty, Cancelled):
            pass
        except BaseException as error:
            errors.append(error)
            cancelled.set()

    threads = [threading.Thread(target=work, daemon=True) for _ in builds[:_AT_ONCE]]
    try:
        for thread in threads:
            thread.start()
        yield cancelled.set
        for thread in threads:
            thread.join()
    except BaseException:
        cancelled.set()
        give_up = time.monotonic() + _CANCEL_WAIT_S
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0, give_up - time.monotonic()))
        raise
    if errors:
        raise errors[0]

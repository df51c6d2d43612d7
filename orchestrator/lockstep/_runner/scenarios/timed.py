"""Describes a backend as the timing loop sees it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from lockstep._runner.backend_run import BackendRun
from lockstep._schema.measurements import Round


class Timed:
    """Offers what taking turns needs of a `BackendRun`. A subclass may say otherwise what one turn is."""

    # If this is set, one call is a whole turn, however little of it is timed.
    has_long_calls = False

    def __init__(self, run: BackendRun) -> None:
        self._run = run
        self.label = run.label
        self.engine = run.engine
        self.renewal_s = run.renewal_s
        self.first_run_ms = run.first_run_ms

    @property
    def is_running(self) -> bool:
        return self._run.is_running

    def time(self, samples: int, calls_per_sample: int, discard: int) -> Round | None:
        return self._run.time(samples, calls_per_sample, discard)

    def renew(self) -> None:
        self._run.renew()


def renew_at_once(backends: Sequence[Timed]) -> None:
    """Replaces the workers side by side, since nothing is timed meanwhile."""
    threads = ThreadPoolExecutor()
    try:
        for renewal in [threads.submit(backend.renew) for backend in backends]:
            renewal.result()
    finally:
        # An interrupt must not wait for a worker that hangs.
        threads.shutdown(wait=False)

"""Describes a backend as the timing loop sees it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from lockstep._runner.backend_run import BackendRun
from lockstep._schema.report import Round
from lockstep_proto._tensors import Tensors


class Timed(Protocol):
    """Lists what taking turns needs of a backend. `BackendRun` documents each member."""

    label: str
    renewal_s: float

    @property
    def is_running(self) -> bool: ...

    @property
    def engine(self) -> str: ...

    @property
    def first_run_ms(self) -> float: ...

    def time(
        self, samples: int, calls_per_sample: int, discard: int, inputs: Tensors | None = None
    ) -> Round | None: ...

    def renew(self) -> None: ...


class Wrapped:
    """Passes all but `time` on to a backend. A subclass says what one turn is."""

    def __init__(self, run: BackendRun) -> None:
        self._run = run
        self.label, self.engine = run.label, run.engine
        self.renewal_s, self.first_run_ms = run.renewal_s, run.first_run_ms

    @property
    def is_running(self) -> bool:
        return self._run.is_running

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

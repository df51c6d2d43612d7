"""Gives every scenario its backends, a shuffled order of turns, and a clock that tests can replace."""

import abc
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, Protocol, TypeVar

from lockstep._base.progress import Update
from lockstep._runner.backend_run import BackendRun
from lockstep._schema.report import Round
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors


class Timed(Protocol):
    """Lists what a scenario may use of a backend. `BackendRun` documents each member."""

    label: str
    renewal_s: float

    @property
    def rounds(self) -> list[Round]: ...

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


_Backend = TypeVar("_Backend", bound=Timed)


class Wrapped:
    """Passes all but `time` on to a backend. A subclass says what one turn is."""

    def __init__(self, run: BackendRun) -> None:
        self._run, self.label, self.renewal_s = run, run.label, run.renewal_s
        self.engine, self.first_run_ms = run.engine, run.first_run_ms

    @property
    def rounds(self) -> list[Round]:
        return self._run.rounds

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


class Scenario(abc.ABC, Generic[_Backend]):
    """Decides which backend runs when, and adds the rounds that count to each."""

    # A scenario that reads the user's data itself is not followed by a pass over all of it.
    reads_data = False

    def __init__(
        self,
        backends: Sequence[_Backend],
        workload: Workload,
        update: Update,
        clock: Callable[[], float] = time.monotonic,
        renew: Callable[[Sequence[Timed]], None] = renew_at_once,
    ) -> None:
        self._backends, self._workload, self._spec = backends, workload, workload.spec.timing
        self._update, self._clock, self._started, self._renew = update, clock, clock(), renew
        self._shuffler = random.Random(workload.spec.inputs.seed)

    @staticmethod
    def settle_inputs(runs: Sequence[BackendRun], workload: Workload, prepare: Callable[[BackendRun], None]) -> None:
        """May prepare some backends ahead of the others, if the inputs depend on what one of them gives."""

    @abc.abstractmethod
    def run(self) -> None:
        """Times the backends, which are prepared and have run once."""

    @property
    def _running(self) -> list[_Backend]:
        return [backend for backend in self._backends if backend.is_running]

    def _shuffled(self) -> list[_Backend]:
        return self._shuffler.sample(self._running, len(self._running))

"""Hands jobs out. Dask would put several on one machine, so each is pinned to a worker that we choose."""

import contextlib
import functools
import logging
import secrets
import time
from collections.abc import Callable, Container, Iterator, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import distributed
from distributed.comm.core import CommClosedError

from lockstep import __version__
from lockstep._base.cache import STAGED, fingerprint
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec
from lockstep._workflows.fleet import worker_tasks
from lockstep_proto._blobs import read_chunks

_PIECE_BYTES = 4 << 20
_CONNECT_S = 10
_POLL_S = 0.1
_Job = TypeVar("_Job")


class Jobs(Protocol[_Job]):
    """Gives a cluster its work, and takes the results."""

    def has_more(self) -> bool: ...

    def take(self, worker: str) -> tuple[_Job, Mapping[Path, str]]:
        """Returns the next job, and the hashes of the files that it needs."""

    def task(self, job: _Job) -> Callable[[str], Any]:
        """Returns what runs on the worker. That is given the folder below which the job's files lie."""

    def finish(self, job: _Job, result: Any) -> None:
        """`result` is None if the worker was lost."""


def check_portable(spec: CaseSpec) -> None:
    for backend in spec.backends:
        if not backend.engine:
            raise UsageError(f"--scheduler keeps a case on one machine, so it takes no address such as {backend.text}")
        if backend.adapter_wheel:
            raise UsageError(f"backend {backend.text!r}: install that wheel on the workers, or drop --scheduler")
        if backend.writes or backend.trials:
            raise UsageError(f"backend {backend.text!r} writes files, which would stay on a worker: drop --scheduler")


def _pieces(files: Mapping[Path, str]) -> Iterator[list[tuple[str, bytes]]]:
    batch, size = [], 0
    for path in files:
        batch.append((str(path), b""))  # An empty file must arrive too.
        for chunk in read_chunks(path):
            batch.append((str(path), chunk))
            if (size := size + len(chunk)) >= _PIECE_BYTES:
                yield batch
                batch, size = [], 0
    yield batch


@dataclass(frozen=True)
class _Attempt(Generic[_Job]):
    job: _Job
    worker: str
    # This is None if the worker was lost before the job could start.
    future: Any

    def is_lost(self, workers: Container[str]) -> bool:
        if self.future and self.future.status == "error":
            return isinstance(self.future.exception(), distributed.KilledWorker)
        return self.worker not in workers


class _WorkerLost(Exception):
    pass


class _Cluster:
    def __init__(self, client: Any, timeout_s: float, progress: Progress) -> None:
        self._client, self._timeout_s, self._progress = client, timeout_s, progress
        # These are keyed by worker, and None marks one that cannot be used.
        self._machines: dict[str, str | None] = {}
        self._refusal = ""

    def _submit(self, worker: str, function: Callable[..., Any], *arguments: Any) -> Any:
        # The arguments are bound first, or Dask would look for its own keys and tasks inside them.
        task = functools.partial(function, *arguments)
        return self._client.submit(task, key=f"lockstep-{secrets.token_hex(8)}", workers=[worker])

    def _ask(self, worker: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._result(worker, self._submit(worker, function, *arguments))

    def _result(self, worker: str, future: Any) -> Any:
        while True:
            try:
                return future.result(timeout=1)
            except (OSError, distributed.KilledWorker) as error:
                if future.status == "error":  # A full disk there, for one, would fail every case that it is given.
                    self._leave_out(worker, f"failed: {error}")
                    raise _WorkerLost from error
                if not isinstance(error, TimeoutError):
                    raise
            if worker not in self._client.nthreads():
                future.cancel()
                raise _WorkerLost

    def _machine_of(self, worker: str) -> str | None:
        try:
            machine, version = self._client.run(worker_tasks.introduce, workers=[worker])[worker]
        except (OSError, KeyError):  # The worker has just left.
            return None
        except Exception:
            machine, version = "", "no Lockstep"
        if version != __version__:
            self._leave_out(worker, f"has {version}, and needs Lockstep {__version__}")
        return str(machine) if version == __version__ else None

    def _leave_out(self, worker: str, why: str) -> None:
        self._machines[worker], self._refusal = None, f"the worker {worker} {why}"
        self._progress.say(f"Leaving a worker out: {self._refusal}")

    def _usable(self) -> dict[str, str]:
        """Returns each usable worker's machine."""
        workers = self._client.nthreads()
        self._machines |= {worker: self._machine_of(worker) for worker in workers if worker not in self._machines}
        return {worker: machine for worker in workers if (machine := self._machines[worker])}

    def _start(self, jobs: Jobs[_Job], worker: str) -> _Attempt[_Job]:
        job, files = jobs.take(worker)
        hashes = {str(path): sha256 for path, sha256 in files.items()}
        key, transfer = fingerprint(hashes), STAGED + secrets.token_hex(8)
        try:
            if not (root := self._ask(worker, worker_tasks.has_files, hashes, key)):
                for pieces in _pieces(files):
                    self._ask(worker, worker_tasks.receive, transfer, pieces)
                root = self._ask(worker, worker_tasks.keep, transfer, hashes, key)
        except _WorkerLost:
            root = None
        if not root:
            return _Attempt(job, "", None)
        return _Attempt(job, worker, self._submit(worker, jobs.task(job), root))

    def _collect(self, attempt: _Attempt[_Job]) -> Any:
        """Returns None if its worker was lost with the result."""
        with contextlib.suppress(_WorkerLost):
            return self._result(attempt.worker, attempt.future)
        return None

    def _await_workers(self) -> dict[str, str]:
        """Waits for as long as --timeout, since a cluster may be starting new workers."""
        give_up, is_told = time.monotonic() + self._timeout_s, False
        while not (workers := self._usable()):
            if self._refusal or time.monotonic() > give_up:
                cause = self._refusal or f"it has had no worker for {self._timeout_s:g} s"
                raise BackendFailure("unavailable", f"the cluster cannot run the rest: {cause}")
            if not is_told:
                self._progress.say("Waiting for a worker.")
            is_told = True
            time.sleep(_POLL_S)
        return workers

    def run(self, jobs: Jobs[_Job]) -> None:
        running: dict[str, _Attempt[_Job]] = {}
        while jobs.has_more() or running:
            workers = self._usable() if running else self._await_workers()
            for machine, attempt in list(running.items()):
                if (is_lost := attempt.is_lost(workers)) or attempt.future.done():
                    jobs.finish(running.pop(machine).job, None if is_lost else self._collect(attempt))
            for worker, machine in workers.items():
                if machine not in running and self._machines[worker] and jobs.has_more():
                    running[machine] = self._start(jobs, worker)
            time.sleep(_POLL_S)


def run_jobs(address: str, jobs: Jobs[_Job], timeout_s: float, progress: Progress) -> None:
    """Gives each machine one job at a time. It waits `timeout_s` for a first worker."""
    for name in ("distributed", "distributed.client"):  # They would print tracebacks of what we report in a line.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        client = distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"--scheduler {address}: no Dask scheduler answers there: {error}") from error
    try:
        _Cluster(client, timeout_s, progress).run(jobs)
    except (CommClosedError, CancelledError, RuntimeError, OSError, AttributeError) as error:
        if client.status == "running" and not isinstance(error, CommClosedError | ConnectionError):
            raise
        raise BackendFailure("unavailable", f"the scheduler at {address} was lost: --resume goes on") from error
    finally:
        with contextlib.suppress(Exception):
            client.close(timeout=2)

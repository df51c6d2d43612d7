"""Drives the instances of one set-up on one backend."""

import math
import statistics
import time
from typing import Any

from lockstep._base.errors import BackendFailure
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.scenarios.throughput.batches import Batching
from lockstep._runtime.session import Session, serve_together
from lockstep._schema.measurements import Round
from lockstep._stats.queueing import Server
from lockstep_proto import benchmark_pb2 as pb

_TURN_MS = 150.0
# A call this long needs no other before it to fill the caches.
_LONG_CALL_MS = 500.0


class Instances:
    """Holds some workers that run one model side by side. Its methods raise BackendFailure."""

    def __init__(self, run: BackendRun, batching: Batching, count: int, threads: int) -> None:
        self.run, self.batching, self.count, self.threads = run, batching, count, threads
        self._sets = batching.requests
        # A turn goes on from the request at which the one before it stopped.
        self._start = 0
        self._sessions: list[Session] = []
        self._has_inputs = False
        self.call_ms = self.opening_s = 0.0
        # These describe the workers that are open, or were last.
        self.peak_rss_mb, self.checked_calls = 0.0, 0

    def __str__(self) -> str:
        return f"{self.count} × {self.threads} threads at batch {self.batching.size}"

    def _open(self, **fields: Any) -> Session:
        opener = self.run.opener
        return opener.open_timed(**fields) if self.batching.is_mix else opener.open(self._sets[0], **fields)

    def open(self) -> None:
        """Starts new workers. One that has compiled the model is replaced, since compiling leaves traces."""
        self.close()
        began = time.monotonic()
        try:
            while len(self._sessions) < self.count:
                session = self._open(threads=self.threads, instances=self.count, instance=len(self._sessions))
                self._sessions.append(session)
                if session.prepared.newly_cached and not self.call_ms:
                    self.close()
                    began = time.monotonic()
                self.call_ms = self.call_ms or session.prepared.first_run_ms
        except BackendFailure:
            self.close()
            raise
        if self.batching.is_mix:
            self.full_turn(1)  # The first call on each size may be slow.
        self.opening_s = time.monotonic() - began

    def close(self) -> None:
        self._has_inputs = False
        while self._sessions:
            self._sessions.pop().close()

    def turn(self, **fields: Any) -> list[pb.InstanceTimes]:
        """Takes one turn under load, and hands the sampled outputs to the cross-check."""
        fields |= {"discard": int(self.call_ms < _LONG_CALL_MS), "batch_size": self.batching.size}
        unsampled = [place for place, index in enumerate(self.batching.input_sets) if index is None]
        fields |= {"start": self._start, "unsampled": unsampled}
        found = serve_together(self._sessions, self._sets, sends_inputs=not self._has_inputs, **fields)
        self._has_inputs = True
        for sampled in (sampled for one in found for sampled in one.sampled):
            self.run.keep(self.batching.input_sets[sampled.input_set] or 0, sampled.outputs, is_under_load=True)
        self.run.note_load(*(one.load for one in found))
        typical = statistics.fmean if self.batching.is_mix else statistics.median
        self.call_ms = typical([ms for one in found for ms in one.calls_ms])
        self._start = (self._start + len(found[0].calls_ms)) % len(self._sets)
        self.peak_rss_mb = sum(one.load.peak_rss_mb for one in found)
        self.checked_calls += sum(one.checked for one in found)
        return found

    def full_turn(self, calls: int | None = None) -> Round:
        """Takes a turn with a queue that is always full. The round's one sample is the time for each sample."""
        least = 2 if self.call_ms < _LONG_CALL_MS else 1
        calls = calls or max(math.ceil(_TURN_MS / self.call_ms), least)
        # Only whole passes through a mix give rates that can be compared.
        whole = len(self._sets) if self.batching.is_mix else 1
        found = self.turn(calls=math.ceil(calls / whole) * whole)
        per_ms = sum(len(one.calls_ms) * self.batching.size / one.end_ms for one in found)
        latencies = [round(ms, 4) for one in found for ms in one.calls_ms]
        return Round(process=0, calls_per_sample=1, samples_ms=[1 / per_ms], latencies_ms=latencies)

    def as_server(self, calls_ms: list[float]) -> Server:
        return Server(calls_ms, self.count, self.batching.size)

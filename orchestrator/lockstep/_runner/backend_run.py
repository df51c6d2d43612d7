"""Keeps one backend's worker running during one case, and says whether it has failed."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from lockstep._base.errors import BackendFailure
from lockstep._check.precisions import own_precision
from lockstep._engines.backends import Backend
from lockstep._onnx.model import Model
from lockstep._runner.answers import Answers
from lockstep._runner.opener import Opener
from lockstep._runtime.client import Client
from lockstep._runtime.session import Session
from lockstep._schema.measurements import Call, Recompile, Round
from lockstep._workload.trials import Trials
from lockstep._workload.workload import Workload, shape_key
from lockstep_common.host import describe_host
from lockstep_proto import benchmark_pb2 as pb
from lockstep_proto._tensors import Tensors

# Loading a build from the cache takes about this long.
_CACHED_BUILD_S = 0.5
# Fewer calls than this only check the outputs, and are not worth a second process.
_FEWEST_CALLS_THAT_COUNT = 3
# An output that is equal in this many runs is treated as deterministic.
_REPEATS = 8


class BackendRun:
    """Drives the session that is timed. After a failure, its methods do nothing."""

    def __init__(
        self,
        backend: Backend,
        launcher: str,
        client: Client | BackendFailure,
        workload: Workload,
        trials: Trials | None = None,
    ) -> None:
        self.backend, self.label, self.launcher = backend, backend.label, launcher
        self.client = client if isinstance(client, Client) else None
        self.failure = client if isinstance(client, BackendFailure) else None
        self.opener = Opener(backend, self.client, workload, trials)
        self.answers = Answers()
        self.session: Session | None = None
        # This is the answer of its first worker.
        self.prepared: pb.Prepared | None = None
        self.recompiles: list[Recompile] = []
        # These give the memory and the other load during each turn, with those of the warm-up.
        self.loads_by_worker: list[list[pb.Round]] = [[]]
        # For each size of a mix, this is the time of a new worker's first call on it, keyed by one of its requests.
        self.first_calls_ms: dict[int, float] = {}
        # A new worker process is expected to cost this long.
        self.renewal_s = 0.0
        self.is_finished = False

    @property
    def is_running(self) -> bool:
        return self.failure is None

    @property
    def model(self) -> Model:
        return self.opener.model

    @property
    def engine(self) -> str:
        return self.client.description.engine if self.client else ""

    @property
    def is_on_this_cpu(self) -> bool:
        host = self.client.description.host if self.client and self.prepared and not self.prepared.device else None
        return self.is_running and host is not None and host.machine_id == describe_host()["machine_id"]

    @property
    def first_run_ms(self) -> float:
        return self.prepared.first_run_ms if self.prepared else 0.0

    @property
    def can_cycle(self) -> bool:
        """Says whether its timed calls can go through several input sets."""
        return self.opener.takes_requests and bool(self.prepared and not self.prepared.loads_slowly)

    @property
    def served_requests(self) -> list[int]:
        """Returns the requests that the timed session takes. A rewrite may have one branch built in."""
        requests = enumerate(self._workload.requests)
        return [index for index, inputs in requests if self.session and self.opener.serves(self.session, inputs)]

    @property
    def loads(self) -> list[pb.Round]:
        return [one for worker in self.loads_by_worker for one in worker]

    @property
    def peaks_mb(self) -> list[float]:
        """Returns the peak memory of each worker that has been timed."""
        peaks = (max((one.peak_rss_mb for one in worker), default=0) for worker in self.loads_by_worker)
        return [*filter(None, peaks)]

    @property
    def precision(self) -> str:
        return own_precision(self.prepared.options if self.prepared else self.backend.options)

    @property
    def _workload(self) -> Workload:
        return self.opener.workload

    def fail(self, failure: BackendFailure) -> None:
        self.failure = failure

    @contextlib.contextmanager
    def keeping_failure(self) -> Iterator[None]:
        """Makes a failure in the block the end of this backend."""
        try:
            yield
        except BackendFailure as failure:
            self.fail(failure)

    @contextlib.contextmanager
    def _skipping_extra_set(self, input_set: int) -> Iterator[None]:
        try:
            yield
        except BackendFailure as failure:
            if input_set not in self._workload.extra_sets or failure.status == "unavailable":
                raise
            self.answers.failures[input_set] = failure
            # The worker may have ended, and the backend is still to be timed.
            self._close()

    def prepare(self, threads: int, progress: Callable[[str], None]) -> None:
        with self.keeping_failure():
            self.session = self.opener.open_first(threads, progress)
            self.prepared = prepared = self.session.prepared
            self.session.check_can_run()
            saved_s = 0 if prepared.compile_cached else max(prepared.compile_s - _CACHED_BUILD_S, 0)
            self.renewal_s = time.monotonic() - self.opener.opened_at - saved_s
            # What compiling leaves in a process can slow its runs by 40%, which a cached run would not show.
            calls = self._workload.spec.timing.iterations or math.inf
            if prepared.newly_cached and calls >= _FEWEST_CALLS_THAT_COUNT:
                self._replace_worker()
            self.first_calls_ms = self._call_each_size()
            self.renewal_s += sum(self.first_calls_ms.values()) / 1000

    def _call_each_size(self) -> dict[int, float]:
        """Warms a new worker up for every size of a mix, and returns how long each of those calls took."""
        if not (mix := self._workload.mix):
            return {}
        by_shape = {shape_key(mix.requests[index]): index for index in mix.order(self._workload.spec.inputs.seed)}
        order = [index for shape, index in by_shape.items() if shape != shape_key(self._workload.input_sets[0])]
        found = self.time(len(order), 1, 0, order=order) if order else None
        return dict(zip(order, found.samples_ms, strict=True)) if found else {}

    def _replace_worker(self) -> None:
        self.collect_timed()
        self._close()
        self._reopen()
        self.collect()

    def renew(self) -> None:
        """Replaces the worker process. The outputs of both the old and the new are checked, since both are timed.

        Different backends may be renewed from different threads at once.
        """
        with self.client.lock if self.client else contextlib.nullcontext():
            self._replace_worker()
            self._call_each_size()

    def collect_timed(self) -> None:
        """Keeps the outputs of the call that was timed last, if it read an input set, and else those of the first."""
        request = self.session.last_request if self.is_running and self.session else None
        if request is None or (input_set := self._workload.request_sets[request]) is None:
            self.collect()
        elif self.session:
            with self.keeping_failure():
                self.keep(input_set, self.session.run())

    def start_over(self, workload: Workload) -> None:
        """Goes on with other inputs. If it is prepared already, it forgets its outputs and opens a new worker."""
        self.opener.workload = workload
        if self.prepared and self.is_running:
            self._close()
            self.answers.clear()
            self._reopen()
            self.prepared.inputs_sha256 = workload.input_set_sha256[0]
            self.collect()

    def collect(self, input_set: int = 0) -> None:
        """Keeps the outputs for one input set. For the first, it takes those of the last run if that read it."""
        if not (self.is_running and (session := self.session)):
            return
        inputs = self._workload.input_sets[input_set]
        with self.keeping_failure(), self._skipping_extra_set(input_set), contextlib.ExitStack() as cleanup:
            if self.opener.serves(session, inputs):
                outputs = session.run(None if session.last_ran_first_inputs() and not input_set else inputs)
            else:
                if session.prepared.device:  # A device may take one session at a time.
                    self._close()
                tunes = input_set not in self._workload.extra_sets
                other = cleanup.enter_context(self.opener.open_other(inputs, tunes=tunes))
                cost = {"compile_s": other.prepared.compile_s, "cached": other.prepared.compile_cached}
                self.recompiles.append(Recompile.model_validate({"input_set": input_set, **cost}))
                outputs = other.run()
            self.keep(input_set, outputs)
        self._reopen()

    def keep(self, input_set: int, outputs: Sequence[pb.Tensor], *, is_under_load: bool = False) -> None:
        assert self.client
        picked = [one for one in outputs if one.name in (self.model.picked_outputs or [one.name])]
        self.answers.fetch(self.client, input_set, picked, is_under_load=is_under_load)

    def find_steady_outputs(self, input_set: int) -> None:
        """Runs a model with random outputs several times, since noise that is scaled by zero can be checked."""
        inputs = self._workload.input_sets[input_set]
        seen = {name: set[str]() for name in self.model.graph.random_tensors.intersection(self.model.outputs)}
        has_run = self.is_running and input_set not in self.answers.failures
        if seen and has_run and (session := self.session) and self.opener.serves(session, inputs):
            with self.keeping_failure():
                for _ in range(_REPEATS):
                    for one in session.run(inputs) if any(len(hashes) < 2 for hashes in seen.values()) else ():
                        seen.get(one.name, set()).add(one.sha256)
                self.answers.steady |= {(name, input_set) for name, hashes in seen.items() if len(hashes) == 1}

    def infer(self, inputs: Tensors) -> Tensors | None:
        """Returns the outputs for streamed data, which are not kept, or None after a failure."""
        with self.keeping_failure():
            if self.is_running and self.session:
                if self.opener.serves(self.session, inputs):
                    return self.session.infer(inputs)
                with self.opener.open_other(inputs) as other:
                    return other.infer()
        return None

    def time(
        self,
        samples: int,
        calls_per_sample: int,
        discard: int,
        inputs: Tensors | None = None,
        order: Sequence[int] = (),
    ) -> Round | None:
        """Times one turn, and returns None after a failure. `order` names a request for each sample and discard."""
        with self.keeping_failure():
            if self.is_running and self.session:
                counts = {"samples": samples, "calls_per_sample": calls_per_sample, "discard": discard}
                found = self.session.measure(
                    inputs, order, with_copies=self._workload.spec.timing.with_copies, **counts
                )
                self.note_load(found)
                return _round_of(found, calls_per_sample)
        return None

    def note_load(self, *turns: pb.Round) -> None:
        self.loads_by_worker[-1] += turns

    def note_new_worker(self) -> None:
        self.loads_by_worker.append([])

    def finish(self) -> None:
        self.is_finished = True
        self._close()

    def _reopen(self) -> None:
        if self.is_running and not self.session:
            with self.keeping_failure():
                self.session = self.opener.open_timed()
                self.note_new_worker()

    def _close(self) -> None:
        if session := self.session:
            self.session = None
            session.close()


def _rounded(times_ms: Iterable[float]) -> list[float]:
    """Keeps five digits, since the rest are noise and would double the size of a report."""
    return [float(f"{ms:.5g}") for ms in times_ms]


def _round_of(found: pb.Round, calls_per_sample: int) -> Round:
    calls = [
        Call(duration_ms=one.duration_ms, output_rms=[x if math.isfinite(x) else None for x in one.output_rms])
        for one in found.calls
    ]
    times: dict[str, Any] = {"samples_ms": _rounded(found.samples_ms), "latencies_ms": _rounded(found.first_tokens_ms)}
    return Round(process=0, calls_per_sample=calls_per_sample, calls=calls, **times)

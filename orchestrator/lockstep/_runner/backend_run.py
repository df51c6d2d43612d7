"""Keeps track of one backend during one case."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep._base.artifacts import Artifact
from lockstep._base.cache import scratch_folder
from lockstep._base.diagnostics import Caution, Diagnostic, Kind, Note
from lockstep._base.errors import BackendFailure
from lockstep._check.pairs import Answer
from lockstep._check.rule import own_precision
from lockstep._engines.backends import Backend
from lockstep._onnx.model import Model
from lockstep._onnx.normalising.cached import Rewrite
from lockstep._onnx.picking import with_extra_outputs
from lockstep._onnx.validity import why_invalid
from lockstep._output.exports import save_export, save_written
from lockstep._runner.rewriting import Fallback
from lockstep._runtime.client import Client
from lockstep._runtime.session import Session
from lockstep._schema.report import Call, Generation, Recompile, Round, Throughput
from lockstep._schema.tuning_records import record_lines
from lockstep._workload.workload import Workload
from lockstep_common.host import describe_host
from lockstep_proto import benchmark_pb2 as pb
from lockstep_proto._tensors import Array, Tensors

# Loading a build from the cache takes about this long.
_CACHED_BUILD_S = 0.5
# Fewer calls than this only check the outputs, and are not worth a second process.
_FEWEST_CALLS_THAT_COUNT = 3
# An output that is equal in this many runs is treated as deterministic.
_REPEATS = 8
_PROFILE_MS = 1000
_MOST_PROFILED_RUNS = 20


class BackendRun:
    """Drives one backend's sessions and keeps what they give. After a failure, its methods do nothing."""

    def __init__(self, backend: Backend, launcher: str, client: Client | BackendFailure, workload: Workload) -> None:
        self.backend, self.label, self.launcher = backend, backend.label, launcher
        self.model = workload.model_for(self.label)
        self.client = client if isinstance(client, Client) else None
        self.failure = client if isinstance(client, BackendFailure) else None
        # This is the answer of its first worker.
        self.prepared: pb.Prepared | None = None
        # This is set if it refused the model as it was given.
        self.fallback: Fallback | None = None
        self.has_faulty_rewrite = False
        self.is_finished = False
        self.answers: list[Answer] = []
        # These outputs of a random operator were the same in every run. Each is a name with an input set.
        self.steady: set[tuple[str, int]] = set()
        # These hold its failures on the workload's extra sets, which may be no fault of its own.
        self.skipped_sets: dict[int, BackendFailure] = {}
        # Its outputs for these sets were dropped, since another backend found the inputs invalid.
        self.dropped_sets: set[int] = set()
        self.rounds: list[Round] = []
        # These are all of its measurements, with those of the warm-up.
        self.measured: list[pb.Round] = []
        self.throughput: Throughput | None = None
        self.generation: Generation | None = None
        self.recompiles: list[Recompile] = []
        self.operators: list[pb.OperatorTime] = []
        self.notes: list[Diagnostic] = []
        self.export_folder: Path | None = None
        self.outputs_file: str | None = None
        # A new worker process is expected to cost this long.
        self.renewal_s = 0.0
        self._workload, self._threads, self._opened_at = workload, 0, 0.0
        # The records are read once, so that every worker of this case builds the same.
        self._records = record_lines(backend.records)
        self._seen: set[tuple[int, str]] = set()
        self._session: Session | None = None

    @property
    def is_running(self) -> bool:
        return self.failure is None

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
    def precision(self) -> str:
        return own_precision(self.prepared.options if self.prepared else self.backend.options)

    @property
    def artifact(self) -> Artifact:
        return self.model.artifact_for(self.client.description.formats if self.client else ())

    @property
    def rewrite(self) -> Rewrite | None:
        return self.fallback.rewrite if self.fallback else None

    def running_model(self, inputs: Tensors) -> Model:
        """Returns the ONNX model that it runs on such inputs."""
        model = self._given_model(inputs)
        return replace(self.rewrite, original=model).made_for(inputs).model if self.rewrite else model

    def _given_model(self, inputs: Tensors) -> Model:
        return self._workload.other_models.get(self.label) or self._workload.model_on(inputs)

    @contextlib.contextmanager
    def keeping_failure(self) -> Iterator[None]:
        """Makes a failure in the block the end of this backend."""
        try:
            yield
        except BackendFailure as failure:
            self.failure, self.rounds = failure, []

    @contextlib.contextmanager
    def _skipping_extra_set(self, input_set: int) -> Iterator[None]:
        try:
            yield
        except BackendFailure as failure:
            if input_set not in self._workload.extra_sets or failure.status == "unavailable":
                raise
            self.skipped_sets[input_set] = failure
            # The worker may have ended, and the backend is still to be timed.
            self._close()

    @contextlib.contextmanager
    def _noting_failure(self, kind: Kind, **facts: Any) -> Iterator[None]:
        try:
            yield
        except BackendFailure as failure:
            self.notes.append(kind.of(message=failure.message, **facts))

    def _open(
        self, model: Artifact | None = None, inputs: Tensors | None = None, *, tunes: bool = True, **more: Any
    ) -> Session:
        assert self.client
        workload, inputs = self._workload, self._workload.input_sets[0] if inputs is None else inputs
        more = {"outputs": self.model.picked_outputs, "records": self._records, "threads": self._threads, **more}
        more |= {"dims": workload.shapes_of(inputs).dims, "device": workload.spec.timing.device}
        model = model or (self.running_model(inputs).onnx if self.artifact.format == "onnx" else self.artifact)
        self._opened_at = time.monotonic()
        return Session(self.client, self.backend if tunes else self.backend.without_tuning(), model, inputs, **more)

    def _open_first(self, progress: Callable[[str], None]) -> Session:
        """Gives it the user's own file, and a normalised one only if it refuses that."""
        try:
            return self._open(progress=progress)
        except BackendFailure as failure:
            is_allowed = self._workload.spec.model.rewrites and self.backend.options.get("stock") != "true"
            is_onnx = self.model.files and self.artifact.format == "onnx"
            if failure.status != "unsupported" or not (is_allowed and is_onnx) or why_invalid(self.model):
                raise
            self.fallback = Fallback(failure)
        progress("normalising the model, which it refuses")
        return self.fallback.open(
            self.model, self._workload.input_sets[0], functools.partial(self._open, progress=progress)
        )

    def prepare(self, threads: int, progress: Callable[[str], None]) -> None:
        self._threads = threads
        with self.keeping_failure():
            self._session = self._open_first(progress)
            self.prepared = prepared = self._session.prepared
            self._session.check_can_run()
            saved_s = 0 if prepared.compile_cached else max(prepared.compile_s - _CACHED_BUILD_S, 0)
            spent_s = time.monotonic() - self._opened_at
            self.renewal_s, iterations = spent_s - saved_s, self._workload.spec.timing.iterations
            # What compiling leaves in a process can slow its runs by 40%, which a cached run would not show.
            if prepared.newly_cached and (iterations or math.inf) >= _FEWEST_CALLS_THAT_COUNT:
                self.renew()

    def renew(self) -> None:
        """Replaces the worker process. The outputs of both the old and the new are checked, since both are timed.

        Different backends may be renewed from different threads at once.
        """
        with self.client.lock if self.client else contextlib.nullcontext():
            self.collect()
            self._close()
            if self.is_running:
                with self.keeping_failure():
                    self._session = self._open()
                self.collect()

    def collect(self, input_set: int = 0) -> None:
        """Keeps the outputs for one input set. For the first, it takes those of the run that was just timed."""
        if not (self.is_running and self.client and (session := self._session)):
            return
        inputs = self._workload.input_sets[input_set]
        with self.keeping_failure(), self._skipping_extra_set(input_set), contextlib.ExitStack() as cleanup:
            if self._takes(session, inputs):
                outputs = session.run(None if session.last_ran_first_inputs() and not input_set else inputs)
            else:
                if session.prepared.device:  # A device may take one session at a time.
                    self._close()
                other = cleanup.enter_context(
                    self._open(inputs=inputs, tunes=input_set not in self._workload.extra_sets)
                )
                cost = {"compile_s": other.prepared.compile_s, "cached": other.prepared.compile_cached}
                self.recompiles.append(Recompile.model_validate({"input_set": input_set, **cost}))
                outputs = other.run()
            self.keep(input_set, outputs)
        if self.is_running and not self._session:
            with self.keeping_failure():
                self._session = self._open()

    def keep(self, input_set: int, outputs: Sequence[pb.Tensor], *, is_under_load: bool = False) -> None:
        """Fetches outputs for the cross-check, unless it has the same already."""
        assert self.client
        picked = [one for one in outputs if one.name in (self.model.picked_outputs or [one.name])]
        if (identity := (input_set, str(picked))) not in self._seen:
            self._seen.add(identity)
            self.answers.append(Answer(input_set, self.client.fetch(picked), is_under_load))

    def start_over(self) -> None:
        """Forgets its outputs and opens a new worker, since the first input set has been replaced."""
        self._close()
        self.answers, self._seen = [], set()
        with self.keeping_failure():
            self._session = self._open()
            assert self.prepared
            self.prepared.inputs_sha256 = self._session.prepared.inputs_sha256
        self.collect()

    def open_another(self, inputs: Tensors, **fields: Any) -> Session:
        """Opens a further session, which the caller closes. `fields` are those of the protocol's PrepareRequest."""
        return self._open(inputs=inputs, **fields)

    def find_steady_outputs(self, input_set: int) -> None:
        """Runs a model with random outputs several times, since noise that is scaled by zero can be checked."""
        inputs = self._workload.input_sets[input_set]
        seen = {name: set[str]() for name in self.model.graph.random_tensors.intersection(self.model.outputs)}
        has_run = self.is_running and input_set not in self.skipped_sets
        if seen and has_run and (session := self._session) and self._takes(session, inputs):
            with self.keeping_failure():
                for _ in range(_REPEATS):
                    for one in session.run(inputs) if any(len(hashes) < 2 for hashes in seen.values()) else ():
                        seen.get(one.name, set()).add(one.sha256)
                self.steady |= {(name, input_set) for name, hashes in seen.items() if len(hashes) == 1}

    def _takes(self, session: Session, inputs: Tensors) -> bool:
        first = self._workload.input_sets[0]
        if self.artifact.format == "onnx" and self._given_model(inputs) is not self._given_model(first):
            return False
        if self.rewrite:
            return self.rewrite.fixed(inputs) == self.rewrite.fixed(first)
        return session.prepared.any_shape or all(array.shape == first[name].shape for name, array in inputs.items())

    def infer(self, inputs: Tensors) -> Tensors | None:
        """Returns the outputs for streamed data, which are not kept, or None after a failure."""
        with self.keeping_failure():
            if self.is_running and self._session:
                if not self.rewrite or self._takes(self._session, inputs):
                    return self._session.infer(inputs)
                with self._open(inputs=inputs) as other:
                    return other.infer()
        return None

    def time(self, samples: int, calls_per_sample: int, discard: int, inputs: Tensors | None = None) -> Round | None:
        """Times one turn, and returns None after a failure. The caller adds it to `rounds` if it counts."""
        with self.keeping_failure():
            if self.is_running and self._session:
                counts = {"samples": samples, "calls_per_sample": calls_per_sample, "discard": discard}
                found = self._session.measure(inputs, with_copies=self._workload.spec.timing.with_copies, **counts)
                self.measured.append(found)
                calls = [
                    Call(
                        duration_ms=one.duration_ms,
                        output_rms=[x if math.isfinite(x) else None for x in one.output_rms],
                    )
                    for one in found.calls
                ]
                times: dict[str, Any] = {"samples_ms": [*found.samples_ms], "latencies_ms": [*found.first_tokens_ms]}
                return Round(process=0, calls_per_sample=calls_per_sample, calls=calls, **times)
        return None

    def probe(self, tensor: str, input_set: int) -> Array | None:
        """Runs the model again with an inner tensor as an output. If that fails, it is no failure of this backend's."""
        inputs = self._workload.input_sets[input_set]
        with contextlib.suppress(BackendFailure), scratch_folder() as folder:
            model = with_extra_outputs(self.running_model(inputs), [tensor], folder)
            with self._open(model, inputs, tunes=False, outputs=[tensor]) as session:
                return session.infer().get(tensor)
        return None

    def write_files(self) -> list[Path]:
        """Saves what its options write, and returns the paths that could not be written."""
        unwritten = []
        for option, path in self.backend.writes.items():
            if self.is_running and self._session and (engine := self.backend.engine):
                unwritten.append(path)
                with self._noting_failure(Note.EXPORT_FAILED, what=option):
                    download = functools.partial(self._session.export, option=option)
                    save_written(path, download, engine.options[option].type == "output-folder")
                    self.notes.append(Note.WROTE.of(option=option, path=str(unwritten.pop())))
        return unwritten

    def profile(self) -> None:
        if self.is_running and self._session:
            call_ms = self.rounds[-1].samples_ms[-1] if self.rounds else self.first_run_ms
            runs = min(max(round(_PROFILE_MS / call_ms), 1), _MOST_PROFILED_RUNS)
            with self._noting_failure(Caution.NO_PROFILE):
                self.operators = sorted(self._session.profile(runs), key=lambda operator: -operator.ms)
                if not self.operators:
                    self.notes.append(Caution.NO_PROFILE.of(message="the engine gave no time for any operator"))

    def export(self, folder: Path, inputs: Tensors | None) -> bool:
        """Saves what was timed, with `inputs` to try it on. Returns False if that failed."""
        if not (self.client and self._session and (self.is_running or self._session.prepared.cannot_run)):
            return True
        with self._noting_failure(Note.EXPORT_FAILED, what="export"):
            save_export(folder, self._session.export, self.client.description.packages, inputs)
            self.export_folder = folder
        return self.export_folder is not None

    def finish(self) -> None:
        self.is_finished = True
        self._close()

    def _close(self) -> None:
        if session := self._session:
            self._session = None
            session.close()

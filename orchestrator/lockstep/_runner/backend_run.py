"""One backend in one case. A failure is written into its result, and takes it out of the rest of the case."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from lockstep._base.artifacts import Artifact
from lockstep._base.errors import BackendFailure
from lockstep._check.pairs import Answer
from lockstep._engines.backends import Backend
from lockstep._output.exports import save_export, save_written
from lockstep._runtime.client import Client
from lockstep._schema.report import Call, Host, OperatorTime, Recompile, Result
from lockstep._schema.tuning_records import append_record, record_lines
from lockstep._workload.workload import Tensors, Workload
from lockstep_proto import benchmark_pb2 as pb
from lockstep_proto._tensors import Array, set_sha256

# About what it takes to load a build from the cache.
_CACHED_BUILD_S = 0.5
# Fewer are a check of the outputs, and not worth a second process.
_FEWEST_CALLS_THAT_COUNT = 3
_PROFILE_MS = 1000
_MOST_PROFILED_RUNS = 20
# The unit in which Linux counts CPU time.
_TICK_S = 0.01


def _own_build(backend: Backend) -> str | None:
    if backend.wheel:
        return f"wheel {backend.wheel.path.name}, sha256 {backend.wheel.sha256}"
    return backend.image and f"image {backend.image}"


class BackendRun:
    def __init__(self, backend: Backend, launcher: str, client: Client | BackendFailure, workload: Workload) -> None:
        self.label = backend.label
        self.result = Result(
            label=backend.label,
            backend=backend.text,
            engine=backend.engine.name if backend.engine else None,
            version=backend.version or None,
            options=dict(backend.options),
            build=_own_build(backend),
            launcher=launcher,
            status="error",
            message="the run ended before this backend had finished",
        )
        self.is_running = True
        self.answers: list[Answer] = []
        # Of its last turn, where the copies are timed too.
        self.last_calls: list[Call] = []
        # What a new worker process is expected to cost.
        self.renewal_s = 0.0
        # Why it is only built, if it is.
        self.cannot_run = ""
        # As they were at the start, so that every worker of this case builds the same.
        self._records = record_lines(backend.records)
        self._backend = backend
        self._workload = workload
        self._model = workload.model_for(self.label)
        self._session = ""
        self._takes_any_shape = False
        # Whether the worker's last run was on the first input set.
        self._ran_first_set = True
        self._cpu_times: list[tuple[float, float, float]] = []
        self._seen: set[tuple[int, bytes]] = set()
        if isinstance(client, BackendFailure):
            self._fail(client)
            return
        self._client = client
        described = client.description
        self.result.engine, self.result.version = described.engine, described.version or self.result.version
        # conda-forge adds its build number, as in 2.1.2.post4. `packages` keeps that.
        if backend.engine and backend.engine.conda_package and described.version.startswith(f"{backend.version}.post"):
            self.result.version = backend.version
        self.result.packages = dict(sorted(described.packages.items()))
        self.result.image_id = client.endpoint.image_id
        self.result.host = Host.model_validate(
            {name: getattr(described.host, name) for name in Host.model_fields} | {"cpuset": [*described.host.cpuset]}
        )

    @property
    def _artifact(self) -> Artifact:
        return self._model.artifact_for(self._client.description.formats)

    def prepare(self, threads: int, progress: Callable[[str], None]) -> None:
        result, began = self.result, time.monotonic()
        with self._failures():
            prepared = self._start(self._artifact, threads, progress)
            self._session, self._takes_any_shape = prepared.session, prepared.any_shape
            self._check_received(prepared.inputs_sha256, self._workload.input_set_sha256[0])
            result.options = dict(sorted(prepared.options.items()))
            result.notes, result.converter = list(prepared.notes), prepared.converter or None
            result.schedules, result.device = prepared.schedules or None, prepared.device or None
            result.experimental, self.cannot_run = prepared.experimental, prepared.cannot_run
            result.threads, result.cpuset = prepared.threads, list(prepared.cpuset)
            result.inputs_sha256, result.model_sha256 = prepared.inputs_sha256, self._model.sha256
            result.format = self._artifact.format
            if result.format == "onnx" and any(
                n.op_type == "DequantizeLinear" for n in self._model.graph.makers.values()
            ):
                result.simulates_int8 = prepared.simulates_int8
            result.compile_s, result.compile_cached = prepared.compile_s, prepared.compile_cached
            if self.cannot_run:
                raise BackendFailure("unavailable", self.cannot_run)
            result.transfer_ms, result.first_run_ms = prepared.transfer_ms, prepared.first_run_ms
            saved_s = 0 if prepared.compile_cached else max(prepared.compile_s - _CACHED_BUILD_S, 0)
            self.renewal_s = time.monotonic() - began - saved_s
            # What compiling leaves in a process can slow its runs by 40%, which a cached run would not show.
            if prepared.newly_cached and (self._workload.spec.iterations or math.inf) >= _FEWEST_CALLS_THAT_COUNT:
                self.renew()

    def renew(self) -> None:
        """A new worker process. The outputs of both the old and the new are checked, since both are timed."""
        self.answer()
        self._end_session()
        if not self.is_running:
            return
        with self._failures():
            self._session = self._start(self._artifact, self.result.threads or 0, lambda _: None).session
            self._ran_first_set = True
        self.answer()

    def answer(self, input_set: int = 0) -> None:
        """For the first set, it takes the outputs of the run that has just been timed, if there is one."""
        if not self.is_running:
            return
        inputs, first = self._workload.input_sets[input_set], self._workload.input_sets[0]
        with self._failures(), contextlib.ExitStack() as cleanup:
            if self._takes_any_shape or all(array.shape == first[name].shape for name, array in inputs.items()):
                inferred = self._client.infer(self._session, None if self._ran_first_set and not input_set else inputs)
                self._ran_first_set = not input_set
            else:
                prepared = self._start(self._artifact, self.result.threads or 0, lambda _: None, input_set)
                cleanup.callback(self._client.release, sessions=[prepared.session])
                cost = Recompile(input_set=input_set, compile_s=prepared.compile_s, cached=prepared.compile_cached)
                self.result.recompiles.append(cost)
                inferred = self._client.infer(prepared.session, None)
            self._check_received(inferred.inputs_sha256, self._workload.input_set_sha256[input_set])
            identity = (input_set, inferred.SerializeToString())
            if identity not in self._seen:
                self._seen.add(identity)
                self.answers.append(Answer(input_set, self._fetch(inferred)))

    def infer(self, inputs: Tensors) -> Tensors | None:
        """For data that is streamed, of which neither side keeps anything. None once it has failed."""
        if self.is_running:
            with self._failures():
                inferred, self._ran_first_set = self._client.infer(self._session, inputs), False
                self._check_received(inferred.inputs_sha256, set_sha256(inputs))
                outputs = self._fetch(inferred)
                self._client.release(tensors=True)
                return outputs
        return None

    def _fetch(self, inferred: pb.Inferred) -> Tensors:
        model = self._model
        return self._client.fetch(one for one in inferred.outputs if not model.all_outputs or one.name in model.outputs)

    def time(self, samples: int, calls_per_sample: int, discard: int, inputs: Tensors | None = None) -> list[float]:
        """Milliseconds per call; empty once it has failed."""
        if self.is_running:
            with self._failures():
                with_copies = self._workload.spec.habits == "megengine"
                measured = self._client.measure(
                    self._session, samples, calls_per_sample, discard, inputs, with_copies=with_copies
                )
                self._ran_first_set = not inputs
                if inputs:
                    self._client.release(tensors=True)
                self.result.peak_rss_mb = max(self.result.peak_rss_mb or 0, measured.peak_rss_mb) or None
                self._cpu_times.append((measured.wall_s, measured.other_cpu_s, measured.stolen_cpu_s))
                self.last_calls = [
                    Call(
                        duration_ms=one.duration_ms,
                        output_rms=[x if math.isfinite(x) else None for x in one.output_rms],
                    )
                    for one in measured.calls
                ]
                return list(measured.samples_ms)
        return []

    def probe(self, model: Artifact, tensor: str, input_set: int) -> Array | None:
        """One output of another model. That failing is no failure of this backend's."""
        with contextlib.suppress(BackendFailure), contextlib.ExitStack() as cleanup:
            session = self._start(model, self.result.threads or 0, lambda _: None, input_set).session
            cleanup.callback(self._client.release, sessions=[session])
            outputs = self._client.infer(session, None).outputs
            return self._client.fetch(output for output in outputs if output.name == tensor).get(tensor)
        return None

    def write_files(self) -> list[str]:
        """What its options ask for. Returns the paths that could not be written."""
        unwritten = []
        for option, path in self._backend.writes.items() if self.is_running and self._backend.engine else ():
            unwritten.append(str(path))
            with self._optional(option):
                is_folder = bool(self._backend.engine and self._backend.engine.options[option].type == "output-folder")
                save_written(path, functools.partial(self._client.export, self._session, option=option), is_folder)
                self.result.notes.append(f"{option} wrote {unwritten.pop()}")
        return unwritten

    def profile(self) -> None:
        if not self.is_running:
            return
        runs = min(max(round(_PROFILE_MS / self.result.rounds[-1].samples_ms[-1]), 1), _MOST_PROFILED_RUNS)
        with self._optional("profile"):
            operators = sorted(self._client.profile(self._session, runs), key=lambda operator: -operator.ms)
            self.result.profile = [OperatorTime(name=o.name, kind=o.kind, calls=o.calls, ms=o.ms) for o in operators]
            if not operators:
                self.result.notes.append("it has no profile: the engine gave no time for any operator")

    def export(self, folder: Path) -> bool:
        """False if it ran, and yet could not be exported."""
        if self.is_running or self.cannot_run:
            with self._optional("export"):
                download = functools.partial(self._client.export, self._session)
                save_export(folder, download, self.result, self._workload.input_sets[0])
                self.result.export = str(folder)
            return self.result.export is not None
        return True

    @contextlib.contextmanager
    def _optional(self, what: str) -> Iterator[None]:
        try:
            yield
        except BackendFailure as failure:
            self.result.notes.append(f"it has no {what}: {failure.message}")

    def finish(self) -> None:
        if self.is_running:
            self.result.status, self.result.message = "ok", None
            wall_s, other_s, stolen_s = (sum(times[index] for times in self._cpu_times) for index in range(3))
            # Each round's figures are off by up to a tick, and those errors add up as their square root.
            if wall_s > _TICK_S * 20 * len(self._cpu_times) ** 0.5:
                self.result.other_load, self.result.stolen_load = max(other_s, 0) / wall_s, stolen_s / wall_s
        self._end_session()

    def _start(self, model: Artifact, threads: int, progress: Callable[[str], None], input_set: int = 0) -> pb.Prepared:
        workload, backend = self._workload, self._backend
        inputs = workload.input_sets[input_set]
        settings = {"dims": workload.shapes_of(inputs).dims, "options": backend.options, "device": workload.spec.device}

        def on_event(event: pb.Progress) -> None:
            if not event.record:
                progress(event.message)
                return
            self._records.append(event.record)
            if self._backend.records:
                append_record(self._backend.records, event.record)

        return self._client.prepare(model, inputs, on_event, self._records, backend.files, threads=threads, **settings)

    def _check_received(self, sha256: str, sent: str) -> None:
        if sha256 != sent:
            raise BackendFailure("error", "the engine received other inputs than were sent")

    def _end_session(self) -> None:
        if self._session:
            self._client.release(sessions=[self._session])
            self._session = ""

    def _fail(self, failure: BackendFailure) -> None:
        self.is_running = False
        self.result.status, self.result.message = failure.status, failure.message
        self.result.details, self.result.rounds = failure.details or None, []

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except BackendFailure as failure:
            self._fail(failure)

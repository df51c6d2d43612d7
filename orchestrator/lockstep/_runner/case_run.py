"""Runs one case on its backends: it prepares them, collects their outputs, times them and checks them."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lockstep._base.diagnostics import Caution, Diagnostic, Finding, Note
from lockstep._base.errors import UsageError
from lockstep._base.progress import Progress, Update
from lockstep._base.tensor_files import write_npz
from lockstep._check.cross_check import Candidate, CrossCheck, cross_check
from lockstep._check.metric import load_metric
from lockstep._check.pairs import ExtraRuns
from lockstep._check.rule import NEAR
from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._engines.backends import Backend
from lockstep._onnx.precision import is_rounded_coarsely
from lockstep._onnx.work import Work, count_work, may_save_work
from lockstep._output.exports import check_export, file_names
from lockstep._output.folders import writing
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.evaluation import Evaluation, evaluate
from lockstep._runner.evidence import who_is_wrong
from lockstep._runner.extra_sets import settle_extra_sets
from lockstep._runner.noise_meter import NoiseMeter, plain_service
from lockstep._runner.rewrite_check import drop_faulty_rewrites
from lockstep._runner.scenarios import SCENARIOS
from lockstep._runtime.pool import ServicePool, expected_threads
from lockstep._runtime.roofline import machine_roofline
from lockstep._schema.report import Roofline
from lockstep._stats.intervals import latency
from lockstep._stats.roofline import roofline_share
from lockstep._workload.shipped_inputs import generated_like_the_first
from lockstep._workload.trials import Trials
from lockstep._workload.workload import Workload
from lockstep_common.host import describe_host
from lockstep_proto._tensors import Array, Tensors


@dataclass
class CaseRun:
    """Holds the working state of one case. `assemble` turns it into a report's case at any time."""

    spec: CaseSpec
    workload: Workload | None = None
    backends: list[BackendRun] = field(default_factory=list)
    evaluation: Evaluation = field(default_factory=Evaluation)
    check: CrossCheck | None = None
    diagnostics: list[Diagnostic] = field(default_factory=list)
    # This is keyed by label for the backends with a model of their own, and by None for the case's model.
    work: dict[str | None, Work | None] = field(default_factory=dict)
    roofline: Roofline | None = None

    def run(
        self,
        workload: Workload,
        backends: Sequence[Backend],
        pool: ServicePool,
        progress: Progress,
        settings: RunSettings,
        *,
        on_start: Callable[[], None] = lambda: None,
        after_timing: Callable[[Update], None] = lambda _: None,
    ) -> None:
        """Calls `on_start` once the services answer, and `after_timing` while the workers are still there."""
        self.workload, check = workload, workload.spec.check
        metric = load_metric(check.metric) if check.metric else None
        names = file_names([backend.label for backend in backends])
        folders = [settings.export and settings.export / name for name in names]
        for export in filter(None, folders):
            check_export(export)
        pairs = zip(backends, pool.connect(backends, expected_threads(workload.spec)), strict=True)
        self.backends = [BackendRun(one, pool.launcher_name(one), client, workload) for one, client in pairs]
        trials = Trials(backends, pool)
        on_start()
        with progress.step(f"Running {self.spec.name}") as update:
            self._prepare_and_time(workload, trials, update)
            self.evaluation = evaluate(workload, self.backends, metric, update)
            after_timing(update)
            shipped = self._shipped_inputs(workload, settings, trials) if settings.export else None
            for backend, folder in zip(self.backends, folders, strict=True):
                self._finish(backend, folder, shipped, update, wants_profile=settings.profile)
            update("cross-checking", None)
            self.check = self.cross_checked(workload, pool)
        for client in filter(None, (backend.client for backend in self.backends)):
            client.release(blobs=True)
        if workload.spec.timing.scenario != "throughput":  # Its backends do not all run one shape.
            self._place_on_roofline(workload)

    def _place_on_roofline(self, workload: Workload) -> None:
        for label, model in [(None, workload.model), *workload.other_models.items()]:
            self.work[label] = count_work(model, workload.counted_shapes or workload.shapes.by_input)
        if (work := self.work[None]) and work.uncounted:
            self.diagnostics.append(Note.UNCOUNTED.of(operators=[*work.uncounted]))
        threads = [one.prepared.threads for one in self.backends if one.is_on_this_cpu and one.prepared]
        self.roofline = machine_roofline(threads[0]) if work and threads else None
        shares = {one: self.roofline_share(one) or 0 for one in self.backends if one.rounds}
        # Nothing can beat the true limits with plain products, so the limits were measured too low.
        if any(share > 1 and not (may_save_work(one.model.graph) or one.precision) for one, share in shares.items()):
            self.roofline = machine_roofline(threads[0], again=True)

    def roofline_share(self, backend: BackendRun) -> float | None:
        work = self.work.get(backend.label, self.work.get(None))
        if not (work and self.roofline and backend.is_on_this_cpu):
            return None
        return roofline_share(self.roofline, work.flops, work.bytes, latency(backend.rounds).median)

    def cross_checked(self, workload: Workload, pool: ServicePool) -> CrossCheck:
        """Compares the backends' outputs, and says who is wrong if they differ."""
        checked = {one.label: one for one in self.backends if one.label not in workload.only_timed}
        running, spec = [(one.backend, one.client) for one in self.backends], workload.spec
        # A service is started just for a later `compare` only where the tolerance alone is likely to fail.
        is_rough = any(is_rounded_coarsely(workload.model.graph, name) for name in workload.model.outputs)
        records = spec.check.records_noise and bool(is_rough or plain_service(running))
        with NoiseMeter(lambda: running, pool, spec.timing.threads) as meter:
            probe = functools.cache(functools.partial(_probe, workload, checked))
            extra = ExtraRuns(
                probe, meter.runs, lambda label, *output: label in checked and output in checked[label].steady
            )

            def compared() -> CrossCheck:
                candidates = [
                    Candidate(x.label, x.answers, x.is_running, x.precision, x.engine) for x in checked.values()
                ]
                return cross_check(workload, candidates, extra, records_noise=records and bool(workload.model.files))

            found = compared()
            if drop_faulty_rewrites(workload, [*checked.values()], found, meter):
                found = compared()
            more = who_is_wrong(workload, found.split, self.backends, meter) if found.split else []
            if any((pair.rel_rms or 0) > NEAR for pair in found.pairs):  # A smaller error needs no noise.
                more += meter.warnings
        return replace(found, diagnostics=found.diagnostics + more)

    def _common_threads(self, wanted: int | None) -> int:
        hosts = [backend.client.description.host for backend in self.backends if backend.client]
        cores = [host.cores for host in hosts]
        if any(backend.launcher != "remote" for backend in self.backends):
            cores.append(describe_host()["cores"])  # A container does not see the quota that we run under.
        threads = wanted or min(cores, default=1)
        if hosts and threads > (cpus := min(len(host.cpuset) for host in hosts)):
            self.diagnostics.append(Caution.SHARED_CPUS.of(threads=threads, cpus=cpus))
        return threads

    def _prepare_and_time(self, workload: Workload, trials: Trials, update: Update) -> None:
        threads, scenario = self._common_threads(workload.spec.timing.threads), SCENARIOS[workload.spec.timing.scenario]

        def prepare(backend: BackendRun) -> None:
            def show(detail: str) -> None:
                update(f"{backend.label}, {detail}", self.backends.index(backend) / len(self.backends))

            if backend.is_running and not backend.prepared:
                show("preparing")
                backend.prepare(threads, show)
                for input_set in range(len(workload.input_sets)):
                    backend.collect(input_set)
                    backend.find_steady_outputs(input_set)

        scenario.settle_inputs(self.backends, workload, prepare)
        for backend in self.backends:
            prepare(backend)
        self.diagnostics += settle_extra_sets(workload, self.backends, trials.refusal)
        scenario(self.backends, workload, update).run()
        for backend in self.backends:
            backend.collect()  # An engine that goes wrong after many runs was timed going wrong.

    def _shipped_inputs(self, workload: Workload, settings: RunSettings, trials: Trials) -> Tensors | None:
        if settings.export_inputs or not workload.spec.inputs.sources:
            return workload.input_sets[0]
        try:
            return generated_like_the_first(workload, trials.refusal)
        except UsageError as error:
            self.diagnostics.append(Caution.NO_EXPORT_INPUTS.of(reason=str(error)))
            return None

    def _finish(
        self, backend: BackendRun, export: Path | None, inputs: Tensors | None, update: Update, *, wants_profile: bool
    ) -> None:
        if export:
            update(f"{backend.label}, exporting", None)
            if not backend.export(export, inputs):
                self.diagnostics.append(Finding.NOT_EXPORTED.of(backend.label))
        self.diagnostics += [Finding.NOT_WRITTEN.of(backend.label, path=str(path)) for path in backend.write_files()]
        if wants_profile:
            update(f"{backend.label}, profiling", None)
            backend.profile()
        backend.finish()

    def save_outputs(self, number: int, folder: Path | None) -> None:
        """Saves each backend's outputs for the first input set. `number` is the case's place in its report."""
        for index, backend in enumerate(self.backends, 1):
            if folder and backend.answers:
                label = re.sub(r"[^\w.@-]+", "_", backend.label)[:60]
                backend.outputs_file = f"outputs/{number}-{index}-{label}.npz"
                with writing(Path(backend.outputs_file)):
                    write_npz(folder / backend.outputs_file, backend.answers[0].outputs)


def _probe(
    workload: Workload, backends: Mapping[str, BackendRun], tensor: str, input_set: int, label: str | None
) -> Array | None:
    """Runs the model again with an inner tensor as an output, on the backend with that label or else on any."""
    if tensor in workload.input_sets[input_set]:
        return workload.input_sets[input_set][tensor]
    able = (one for one in backends.values() if one.is_running and label in (None, one.label))
    # Where any will do, those that run the original come first.
    attempts = (backend.probe(tensor, input_set) for backend in sorted(able, key=lambda one: bool(one.rewrite)))
    return next((values for values in attempts if values is not None), None)

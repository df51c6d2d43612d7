"""Runs one case on its backends: it prepares them, collects their outputs, times them and checks them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lockstep._base.diagnostics import Caution, Diagnostic
from lockstep._base.errors import UsageError
from lockstep._base.progress import Progress, Update
from lockstep._base.tensor_files import write_npz
from lockstep._check.cross_check import CrossCheck
from lockstep._check.metric import load_metric
from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._engines.backends import Backend
from lockstep._output.exports import check_export, file_names
from lockstep._output.folders import writing
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.by_products import ByProducts
from lockstep._runner.checking import cross_checked
from lockstep._runner.cost_trials import CostTrials
from lockstep._runner.evaluation import Evaluation, evaluate
from lockstep._runner.extra_sets import settle_extra_sets
from lockstep._runner.leaks import leak_mb_per_call
from lockstep._runner.placement import Placement, placed
from lockstep._runner.scenarios import scenario_of
from lockstep._runner.scenarios.base import Measurements
from lockstep._runtime.pool import ServicePool, expected_threads
from lockstep._schema.measurements import Round
from lockstep._workload.shipped_inputs import generated_like_the_first
from lockstep._workload.trials import Trials
from lockstep._workload.workload import Workload
from lockstep_common.host import describe_host
from lockstep_proto._tensors import Tensors


@dataclass
class CaseRun:
    """Holds the working state of one case. `assemble` turns it into a report's case at any time."""

    spec: CaseSpec
    backends: list[BackendRun] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    # Each step of the run gives one of these.
    measured: Measurements | None = None
    evaluation: Evaluation | None = None
    # These are keyed by label.
    by_products: dict[str, ByProducts] = field(default_factory=dict)
    cold_loads_s: Mapping[str, list[float]] = field(default_factory=dict)
    leaks: Mapping[str, float | None] = field(default_factory=dict)
    check: CrossCheck | None = None
    placement: Placement = field(default_factory=Placement)

    @property
    def workload(self) -> Workload | None:
        """Returns the workload with all the input sets that have been run so far."""
        latest = self.evaluation or self.measured
        return latest.workload if latest else None

    def rounds_of(self, backend: BackendRun) -> list[Round]:
        return self.measured.rounds.get(backend.label, []) if self.measured and backend.is_running else []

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
        self.measured = Measurements(workload)
        check = workload.spec.check
        metric = load_metric(check.metric) if check.metric else None
        names = file_names([backend.label for backend in backends])
        folders = [settings.export and settings.export / name for name in names]
        for export in filter(None, folders):
            check_export(export)
        pairs = zip(backends, pool.connect(backends, expected_threads(workload.spec)), strict=True)
        trials = Trials(backends, pool)
        self.backends = [BackendRun(one, pool.launcher_name(one), client, workload, trials) for one, client in pairs]
        self.by_products = {one.label: ByProducts(one) for one in self.backends}
        on_start()
        with progress.step(f"Running {self.spec.name}") as update:
            self.measured = self._prepare_and_time(workload, trials, update)
            self.cold_loads_s = CostTrials(self.backends, workload.spec, update).run()
            self.leaks = {one.label: leak_mb_per_call(one, self.rounds_of(one)) for one in self.backends}
            self.evaluation = evaluate(self.measured.workload, self.backends, metric, update)
            after_timing(update)
            shipped = self._shipped_inputs(workload, settings, trials) if settings.export else None
            for backend, folder in zip(self.backends, folders, strict=True):
                if folder:
                    update(f"{backend.label}, exporting", None)
                    self.diagnostics += self.by_products[backend.label].export(folder, shipped, workload, trials)
                self._finish(backend, update, wants_profile=settings.profile)
            update("cross-checking", None)
            self.check = cross_checked(self.evaluation.workload, self.backends, pool, self.evaluation.accuracy)
        for client in filter(None, (backend.client for backend in self.backends)):
            client.release(blobs=True)
        self.placement = placed(self.measured, self.backends)

    def _common_threads(self, wanted: int | None) -> int:
        hosts = [backend.client.description.host for backend in self.backends if backend.client]
        cores = [host.cores for host in hosts]
        if any(backend.launcher != "remote" for backend in self.backends):
            cores.append(describe_host()["cores"])  # A container does not see the quota that we run under.
        threads = wanted or min(cores, default=1)
        if hosts and threads > (cpus := min(len(host.cpuset) for host in hosts)):
            self.diagnostics.append(Caution.SHARED_CPUS.of(threads=threads, cpus=cpus))
        return threads

    def _prepare_and_time(self, workload: Workload, trials: Trials, update: Update) -> Measurements:
        threads = self._common_threads(workload.spec.timing.threads)
        kind = scenario_of(workload.spec)

        def prepare(backend: BackendRun) -> None:
            def show(detail: str) -> None:
                update(f"{backend.label}, {detail}", self.backends.index(backend) / len(self.backends))

            if backend.is_running and not backend.prepared:
                show("preparing")
                backend.prepare(threads, show)
                for input_set in range(len(workload.input_sets)):
                    backend.collect(input_set)
                    backend.find_steady_outputs(input_set)

        if (settled := kind.settle_inputs(workload, self.backends, prepare)) is not workload:
            workload = settled
            for backend in self.backends:
                backend.start_over(workload)
        for backend in self.backends:
            prepare(backend)
        self.diagnostics += settle_extra_sets(workload, self.backends, trials.refusal)
        scenario = kind(workload, self.backends, update)
        self.measured = Measurements(workload, scenario.rounds)
        measured = scenario.run()
        for backend in self.backends:
            backend.collect_timed()  # An engine that goes wrong after many runs was timed going wrong.
        return measured

    def _shipped_inputs(self, workload: Workload, settings: RunSettings, trials: Trials) -> Tensors | None:
        if settings.export_inputs or not workload.spec.inputs.sources:
            return workload.input_sets[0]
        try:
            return generated_like_the_first(workload, trials.refusal)
        except UsageError as error:
            self.diagnostics.append(Caution.NO_EXPORT_INPUTS.of(reason=str(error)))
            return None

    def _finish(self, backend: BackendRun, update: Update, *, wants_profile: bool) -> None:
        by_products = self.by_products[backend.label]
        self.diagnostics += by_products.write_files()
        if wants_profile:
            update(f"{backend.label}, profiling", None)
            by_products.profile(self.rounds_of(backend))
        backend.finish()

    def save_outputs(self, number: int, folder: Path | None) -> None:
        """Saves each backend's outputs for the first input set. `number` is the case's place in its report."""
        for index, backend in enumerate(self.backends, 1):
            if folder and backend.answers:
                label = re.sub(r"[^\w.@-]+", "_", backend.label)[:60]
                name = self.by_products[backend.label].outputs_file = f"outputs/{number}-{index}-{label}.npz"
                with writing(Path(name)):
                    write_npz(folder / name, backend.answers[0].outputs)

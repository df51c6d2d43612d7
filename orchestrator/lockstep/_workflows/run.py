"""Runs cases into one report, for `run`, `suite` and the Python functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lockstep._base.errors import BAD_USAGE, UsageError
from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec, Request, RunSettings
from lockstep._engines.backends import default_backends
from lockstep._models.exports import opened
from lockstep._output.exports import file_names
from lockstep._output.folders import make_folder
from lockstep._output.reports import RunFolder
from lockstep._runner.assembly import assemble
from lockstep._runner.case_run import CaseRun
from lockstep._runner.cases import CaseJob, Executor, run_here
from lockstep._runner.scenarios import scenario_of
from lockstep._runtime.pool import ServicePool
from lockstep._schema.files import new_report
from lockstep._schema.outcome import exit_code
from lockstep._schema.report import Case, Report
from lockstep._workflows.against import with_baselines


@dataclass(frozen=True)
class Plan:
    """Says which cases run, and how. The mappings are keyed by the case's name, and only a suite has them."""

    specs: Sequence[CaseSpec]
    settings: RunSettings
    # These are the hashes by which --resume knows a case.
    keys: Mapping[str, str] = field(default_factory=dict)
    # These cases are kept from earlier runs, each with the folder of its saved outputs.
    finished: Mapping[str, tuple[Case, Path]] = field(default_factory=dict)
    executor: Executor = run_here
    is_resumed: bool = False
    # This holds services that were started ahead of time, for cases that run here.
    pool: ServicePool | None = None

    def __post_init__(self) -> None:
        for spec in self.specs:
            scenario_of(spec).check(spec, self.settings)
        for spec in self.specs:
            for flag in spec.timing.gates if len(spec.backends) == 1 else ():
                raise UsageError(
                    f"{flag} compares with the first backend: name at least two with -b, or give --against"
                )
            if spec.timing.max_slowdown is not None and spec.timing.iterations == 1:
                raise UsageError("--max-slowdown needs more than one timed call: raise --iterations, or drop it")


def case_for(model: str, request: Request) -> CaseSpec:
    [spec] = with_baselines([opened(request.applied_to(CaseSpec.of(model)))], request.settings.against)
    return spec


def without_needless_checks(spec: CaseSpec, settings: RunSettings) -> CaseSpec:
    """Only times a lone backend, unless the user asks for a check or keeps the result for a later `compare`."""
    is_kept = settings.out or settings.save_outputs or settings.export
    is_checked = len(spec.backends) != 1 or spec.inputs.sources or spec.inputs.thorough or spec.check.strict
    return spec if is_kept or is_checked else spec.updated(is_only_timed=True, records_noise=False)


def _gated_ratios(spec: CaseSpec) -> int:
    labels = [backend.label for backend in spec.backends or default_backends(spec.timing.device)]
    return len(spec.timing.gated_pairs(labels)) if spec.timing.gates or spec.timing.baselines else 0


def outputs_folder(folder: RunFolder | None, settings: RunSettings) -> Path | None:
    return folder.staging.files if folder and settings.save_outputs else None


def run_plan(plan: Plan, folder: RunFolder | None, progress: Progress, on_case: Callable[[Case], None]) -> Report:
    """Returns the report, which is that of `folder` if there is one. `on_case` gets each case once it is finished."""
    report, settings, jobs = folder.report if folder else new_report(), plan.settings, []
    export, is_suite = settings.export and make_folder(settings.export, "--export"), len(plan.specs) > 1
    gated = sum(map(_gated_ratios, plan.specs))
    for number, (spec, name) in enumerate(zip(plan.specs, file_names([x.name for x in plan.specs]), strict=True), 1):
        if folder and spec.name in plan.finished:
            folder.take_outputs(*plan.finished[spec.name])
            report.cases.append(plan.finished[spec.name][0])
            on_case(report.cases[-1])
        else:
            report.cases.append(assemble(CaseRun(spec)))
            own = settings.updated(export=export / name) if export and is_suite else settings
            gated_spec = spec.updated(comparisons=gated or 1)
            jobs.append(CaseJob(number, gated_spec, own, outputs_folder(folder, settings), goes_on=is_suite))
    if folder and len(plan.specs) == len(jobs) == 1 and plan.executor is run_here:
        # A mistake in the command is named before one in the folder.
        jobs[0] = replace(jobs[0], on_loaded=folder.check)
    elif folder:
        folder.check()

    def publish(job: CaseJob, case: Case, is_finished: bool) -> None:
        key = plan.keys.get(case.name) if is_finished else None
        case = report.cases[job.number - 1] = case.model_copy(update={"key": key})
        if folder and (key or (case.results and not is_finished)):
            folder.save_progress(case if key else None)
        if is_finished:
            on_case(case)

    if jobs and plan.pool:
        run_here(jobs, progress, publish, plan.pool)
    elif jobs:
        plan.executor(jobs, progress, publish)
    # A mistake in the command fails every case, and must not cost the report that is already there.
    if all(case.exit_code == BAD_USAGE and not case.results for case in report.cases):
        raise UsageError(f"no case could run: {report.cases[0].error}")
    report.exit_code = exit_code(report)
    return report

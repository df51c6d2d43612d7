"""Running cases into one report."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lockstep._case import Extras, run_case, save_outputs
from lockstep._errors import BAD_USAGE, OWN_FAILURE, BackendFailure, UsageError, describe, exit_code_of, is_disk_full
from lockstep._exporting import file_names
from lockstep._launch.services import Services
from lockstep._locate.hint import locate_command
from lockstep._progress import Progress
from lockstep._report.schema import Case, Report
from lockstep._workload.exports import opened
from lockstep._workload.fetching import backends_for, fetch_model, workload_for
from lockstep._workload.hub import Offline
from lockstep._workload.sources import Source
from lockstep._workload.spec import CaseSpec


@dataclass(frozen=True)
class RunSettings:
    launcher: str | None = None
    timeout_s: float = 900.0
    # Where to save the outputs, if anywhere.
    outputs_folder: Path | None = None
    extras: Extras = field(default_factory=Extras)
    # Whether an error in one case leaves the others to run.
    goes_on: bool = False
    on_loaded: Callable[[], None] | None = None


@dataclass(frozen=True)
class Turn:
    """A case that is still to run."""

    # In its report, from 1.
    number: int
    spec: CaseSpec
    case: Case
    extras: Extras


Runner = Callable[[Sequence[Turn], RunSettings, Progress, Callable[[Case], None]], None]


def new_case(spec: CaseSpec) -> Case:
    summary = "the run ended before this case had"
    return Case(name=spec.name, model=spec.model, backends_named=bool(spec.backends), seed=spec.seed, summary=summary)


def _fetch(spec: CaseSpec, case: Case, services: Services, progress: Progress) -> Source | None:
    try:
        return fetch_model(opened(spec), services, progress)
    except Offline as reason:
        case.verdict, case.summary = "skipped", str(reason)
    except BackendFailure as failure:
        # An exporter that cannot be set up is what being offline looks like, too.
        case.verdict = "skipped" if failure.status == "unavailable" else "incomplete"
        case.summary = f"the model could not be fetched, read or exported: {failure.message}"
    return None


@contextlib.contextmanager
def _confined_to(case: Case, settings: RunSettings) -> Iterator[None]:
    """Records an error in the case, where other cases are still to run. A full disk would end those too."""
    try:
        yield
    except Exception as error:
        if not settings.goes_on or isinstance(error, InterruptedError) or is_disk_full(error):
            raise
        case.error, case.exit_code = describe(error), exit_code_of(error)
        case.verdict, case.summary = "incomplete", case.error
        if case.exit_code == OWN_FAILURE:
            traceback.print_exc()
            case.summary = f"Lockstep itself failed on this case, so please report it: {error!r}"


def _run_turn(turn: Turn, source: Source, settings: RunSettings, services: Services, progress: Progress) -> None:
    spec, case, backends = turn.spec, turn.case, backends_for(turn.spec)
    # Services start while the model is read, but a mistake in it should not wait for an image to build.
    if services.are_built(backends):
        services.launch(backends)
    case.backends_named |= len(backends) == 1
    workload = workload_for(spec, source, services, progress)
    if settings.on_loaded:
        settings.on_loaded()
    contenders = run_case(case, workload, backends, services, progress, turn.extras)
    case.locate_command = locate_command(case, spec, backends, settings.launcher)
    if settings.outputs_folder:
        save_outputs(contenders, turn.number, settings.outputs_folder)


def run_here(turns: Sequence[Turn], settings: RunSettings, progress: Progress, on_case: Callable[[Case], None]) -> None:
    with contextlib.closing(Services(settings.launcher, settings.timeout_s, progress)) as services:
        # A version that does not exist should not wait for the others to build.
        services.are_built([backend for turn in turns if turn.spec.backends for backend in backends_for(turn.spec)])
        sources = {}
        for turn in turns:
            with _confined_to(turn.case, settings):
                sources[turn.number] = _fetch(turn.spec, turn.case, services, progress)
        for turn in turns:
            if source := sources.pop(turn.number, None):
                with _confined_to(turn.case, settings):
                    _run_turn(turn, source, settings, services, progress)
            if turn.case.error and turn.case.results:
                services.close()  # they still hold the case's workers and files
            on_case(turn.case)


def run_cases(
    report: Report,
    specs: Sequence[CaseSpec],
    settings: RunSettings,
    progress: Progress,
    on_case: Callable[[Case], None],
    finished: Mapping[str, Case] | None = None,
    runner: Runner = run_here,
) -> None:
    """Adds the cases to `report` at once, and fills each in as it runs. Those that are `finished` are only added."""
    turns, finished, extras = [], finished or {}, settings.extras
    for spec, folder in zip(specs, file_names([spec.name for spec in specs]), strict=True):
        report.cases.append(finished.get(spec.name) or new_case(spec))
        if spec.name not in finished:
            own = replace(extras, export=extras.export / folder) if extras.export and len(specs) > 1 else extras
            turns.append(Turn(len(report.cases), spec, report.cases[-1], own))
    if turns:
        runner(turns, replace(settings, goes_on=len(specs) > 1), progress, on_case)
    # A mistake in the command fails every case, and must not cost the report that is already there.
    if all(case.exit_code == BAD_USAGE and not case.results for case in report.cases):
        raise UsageError(f"no case could run: {report.cases[0].error}")

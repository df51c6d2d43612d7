"""Runs cases one after another on this machine, from fetching their models to their finished results."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lockstep._base.diagnostics import Diagnostic, Undecided
from lockstep._base.errors import (
    NO_RESULT,
    OWN_FAILURE,
    BackendFailure,
    UsageError,
    describe,
    exit_code_of,
    is_disk_full,
)
from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._models.exports import opened
from lockstep._models.fetching import backends_for
from lockstep._models.hub import Offline
from lockstep._models.sources import Source
from lockstep._runner.assembly import assemble
from lockstep._runner.case_run import CaseRun
from lockstep._runner.follow_ups import layers_command, locate_command
from lockstep._runner.scenarios import scenario_of
from lockstep._runtime.pool import ServicePool, expected_threads
from lockstep._schema.report import Case


@dataclass(frozen=True)
class CaseJob:
    """Holds a case that is still to run, with all that another machine would need to know."""

    # This is its place in the report, from 1.
    number: int
    spec: CaseSpec
    settings: RunSettings
    outputs_folder: Path | None = None
    # An error in this case is recorded, and leaves the other cases to run.
    goes_on: bool = False
    # This is called once the model and its inputs have been read without an error.
    on_loaded: Callable[[], None] | None = None


# This is told a job's case whenever it has changed, and whether it is finished.
Publish = Callable[[CaseJob, Case, bool], None]
Executor = Callable[[Sequence[CaseJob], Progress, Publish], None]


@dataclass
class _Ending:
    """Says why a case has ended early, if it has."""

    diagnostic: Diagnostic | None = None
    error: Exception | None = None

    def case(self, run: CaseRun) -> Case:
        case = assemble(run, self.diagnostic)
        if self.error:
            case.error, case.exit_code = describe(self.error), exit_code_of(self.error)
        return case


@contextlib.contextmanager
def _recording_errors(job: CaseJob, ending: _Ending) -> Iterator[None]:
    """Puts an error into `ending`. A full disk would end the later cases too."""
    try:
        yield
    except Exception as error:
        if not job.goes_on or isinstance(error, InterruptedError) or is_disk_full(error):
            raise
        message = describe(error)
        if exit_code_of(error) == OWN_FAILURE:
            traceback.print_exc()
            message = f"Lockstep itself failed on this case, so please report it: {error!r}"
        ending.error = error
        ending.diagnostic = Undecided.CASE_ERROR.of(message=message, exit_code=exit_code_of(error))


def _fetch(job: CaseJob, ending: _Ending, pool: ServicePool) -> Source | None:
    with _recording_errors(job, ending):
        try:
            return scenario_of(job.spec).fetch(opened(job.spec), pool)
        except Offline as reason:
            ending.diagnostic = Undecided.SKIPPED.of(message=str(reason))
        except BackendFailure as failure:
            # An exporter that cannot be set up is what being offline looks like, too.
            kind = Undecided.SKIPPED if failure.status == "unavailable" else Undecided.CASE_ERROR
            message = f"the model could not be fetched, read or exported: {failure.message}"
            ending.diagnostic = kind.of(message=message, exit_code=NO_RESULT)
    return None


def _run(job: CaseJob, source: Source, pool: ServicePool, progress: Progress, publish: Publish) -> Case:
    run, backends, ending = CaseRun(job.spec), backends_for(job.spec), _Ending()

    def publish_so_far() -> None:
        publish(job, assemble(run), False)

    try:
        with _recording_errors(job, ending):
            # Services start while the model is read, but a mistake in it should not wait for an image to build.
            if pool.are_built(backends):
                pool.launch(backends, expected_threads(job.spec))
            workload = scenario_of(job.spec).load(job.spec, source, pool)
            if job.on_loaded:
                job.on_loaded()
            run.run(workload, backends, pool, progress, job.settings, on_start=publish_so_far)
            run.save_outputs(job.number, job.outputs_folder)
    except BaseException:
        publish_so_far()
        raise
    if ending.error and run.backends:
        pool.close()  # The services still hold the case's workers and files.
    case = ending.case(run)
    if not ending.error:
        case.locate_command = locate_command(case, job.spec, backends, job.settings)
        case.layers_command = layers_command(case, job.spec, backends, job.settings)
    return case


def _building_for_downloads(
    jobs: Sequence[CaseJob], pool: ServicePool
) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Builds the backends of the models on the hub, while those are downloaded and exported."""
    with contextlib.suppress(UsageError):  # Its case meets the error again, and reports it.
        backends = [one for job in jobs if job.spec.model.source.startswith("hf:") for one in backends_for(job.spec)]
        if not pool.are_built(backends):
            return pool.building(backends)
    return pool.building([])


def run_here(jobs: Sequence[CaseJob], progress: Progress, publish: Publish, started: ServicePool | None = None) -> None:
    """Runs the cases on `started` if that is given, and closes it afterwards."""
    with contextlib.closing(started or ServicePool(jobs[0].settings, progress)) as pool:
        # A version that does not exist should not wait for the others to build.
        pool.are_built([backend for job in jobs if job.spec.backends for backend in backends_for(job.spec)])
        endings = [_Ending() for _ in jobs]
        with _building_for_downloads(jobs, pool) as cancel:
            sources = [_fetch(job, ending, pool) for job, ending in zip(jobs, endings, strict=True)]
            if not any(sources):
                cancel()
        for job, source, ending in zip(jobs, sources, endings, strict=True):
            case = _run(job, source, pool, progress, publish) if source else ending.case(CaseRun(job.spec))
            publish(job, case, True)

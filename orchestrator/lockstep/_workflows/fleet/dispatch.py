"""Runs a suite's cases on a cluster."""

import functools
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep._base.diagnostics import Undecided
from lockstep._base.errors import NO_RESULT
from lockstep._base.progress import Progress
from lockstep._models.case_files import CaseFiles, whole_path, with_paths_moved
from lockstep._runner.assembly import assemble
from lockstep._runner.case_run import CaseRun
from lockstep._runner.cases import CaseJob, Publish
from lockstep._schema.report import Case
from lockstep._workflows.fleet import worker_tasks
from lockstep._workflows.fleet.cluster import check_portable, run_jobs
from lockstep_proto._blobs import inside

# A case may be what kills its workers.
_MOST_ATTEMPTS = 3


class _Cases:
    def __init__(self, jobs: Sequence[CaseJob], files: CaseFiles, progress: Progress, publish: Publish) -> None:
        self._pending, self._files, self._progress, self._publish = deque(jobs), files, progress, publish
        self._losses = Counter[int]()

    def has_more(self) -> bool:
        return bool(self._pending)

    def take(self, worker: str) -> tuple[CaseJob, Mapping[Path, str]]:
        job = self._pending.popleft()
        self._progress.say(f"Running {job.spec.name} on {worker}")
        return job, self._files.of(job.spec)

    def task(self, job: CaseJob) -> Callable[[str], Any]:
        return functools.partial(worker_tasks.run_case, replace(job, spec=with_paths_moved(job.spec, whole_path)))

    def finish(self, job: CaseJob, result: tuple[str, dict[str, bytes]] | None) -> None:
        if result:
            self._publish(job, _saved(job, *result), True)
            return
        self._losses[job.number] += 1
        if self._losses[job.number] < _MOST_ATTEMPTS:
            self._progress.say(f"The worker of {job.spec.name} was lost, so that case runs again.")
            self._pending.appendleft(job)
            return
        summary = f"{_MOST_ATTEMPTS} workers in a row were lost while they ran it"
        self._publish(
            job, assemble(CaseRun(job.spec), Undecided.CASE_ERROR.of(message=summary, exit_code=NO_RESULT)), True
        )


def _saved(job: CaseJob, text: str, outputs: Mapping[str, bytes]) -> Case:
    for name, data in outputs.items():
        assert job.outputs_folder
        inside(job.outputs_folder, name).parent.mkdir(exist_ok=True)
        inside(job.outputs_folder, name).write_bytes(data)
    return Case.model_validate_json(text).model_copy(update={"model": job.spec.model.source})


def run_on_fleet(address: str, files: CaseFiles, jobs: Sequence[CaseJob], progress: Progress, publish: Publish) -> None:
    for job in jobs:
        check_portable(job.spec)
    run_jobs(address, _Cases(jobs, files, progress, publish), jobs[0].settings.timeout_s, progress)

"""Says where a backend that was set up again from a report is not the one that the report recorded."""

from collections.abc import Iterator, Sequence

from lockstep._base.diagnostics import Diagnostic, Note, Undecided
from lockstep._runner.backend_run import BackendRun
from lockstep._schema.differences import changes_text
from lockstep._schema.report import Result
from lockstep._workload.workload import Workload


def unlike_baselines(runs: Sequence[BackendRun], results: Sequence[Result], workload: Workload) -> Iterator[Diagnostic]:
    for run, result in zip(runs, results, strict=True):
        if not (recorded := run.backend.recorded) or result.status != "ok":
            continue
        # Lockstep's own export or generated model may change with Lockstep, while its source stays.
        is_ours = workload.sizes or (workload.commit and workload.commit == recorded.model_commit)
        if recorded.model_sha256 != result.model_sha256 and (run.backend.model or not is_ours):
            remedy = "name the old file with model= on a backend of your own, and gate against that"
            yield Undecided.OTHER_BASELINE.of(run.label, what="model", remedy=remedy)
        if run.backend.image and recorded.image_id != result.image_id:
            remedy = "name the old image on a backend of your own, and gate against that"
            yield Undecided.OTHER_BASELINE.of(run.label, what="image", remedy=remedy)
        if recorded.code_sha256 != result.code_sha256:
            remedy = "name a wheel or a running service of the old code as a backend, and gate against that"
            yield Undecided.OTHER_BASELINE.of(run.label, what="code", remedy=remedy)
        names = sorted(recorded.packages.keys() | result.packages.keys())
        versions = {name: (recorded.packages.get(name), result.packages.get(name)) for name in names}
        if changes := {name: (was, now) for name, (was, now) in versions.items() if was != now}:
            yield Note.OTHER_PACKAGES.of(run.label, changes=changes_text(changes))
    timing = workload.spec.timing
    if timing.baselines and (alone := [x.label for x in results if not (x.baseline or x.is_baseline)]):
        yield (Undecided.UNGATED if timing.gates else Note.WITHOUT_BASELINE).of(*alone)

"""Decides whose fault a failure on the wide set or on a second size is, since the model may not accept such inputs."""

from collections.abc import Sequence

from lockstep._base.errors import BackendFailure
from lockstep._base.text import listed
from lockstep._engines.discovery import plain_engine
from lockstep._runner.backend_run import BackendRun
from lockstep._workload.workload import Workload


def _is_strict(run: BackendRun) -> bool:
    """Says whether its engine checks every shape and index, so that inputs which it has run are valid."""
    return bool(run.client and run.client.description.engine == plain_engine().name)


def _settle(index: int, runs: Sequence[BackendRun], workload: Workload) -> None:
    """Settles one input set for the backends of one model."""
    failed = {run: run.skipped_sets[index] for run in runs if index in run.skipped_sets}
    answered = [run for run in runs if any(answer.input_set == index for answer in run.answers)]
    if any(map(_is_strict, answered)):
        # Values may be too large for one engine's types and not for another's, so an error on them is no fault.
        faults = ("crashed", "timeout") if index == workload.wide_set else ("crashed", "timeout", "error")
        for run, failure in failed.items():
            if failure.status in faults and run.is_running:
                del run.skipped_sets[index]
                message = f"{failure.message} ({workload.titles[index]})"
                run.failure = BackendFailure(failure.status, message, failure.details)
    elif any(_is_strict(run) or failure.status != "unsupported" for run, failure in failed.items()):
        # The inputs may be invalid, and then what the others gave for them means nothing.
        for run in answered:
            run.answers[:] = [answer for answer in run.answers if answer.input_set != index]
            run.dropped_sets.add(index)


def settle_extra_sets(workload: Workload, runs: Sequence[BackendRun]) -> None:
    """Fails the backends that broke on valid inputs, and drops the outputs for inputs that may be invalid."""
    for index in workload.extra_sets:
        for sha256 in {run.model.sha256 for run in runs}:
            _settle(index, [run for run in runs if run.model.sha256 == sha256], workload)


def extra_set_notes(workload: Workload, runs: Sequence[BackendRun]) -> list[str]:
    notes = []
    for index in workload.extra_sets:
        if failed := [run for run in runs if index in run.skipped_sets]:
            title, labels = workload.titles[index], listed([run.label for run in failed])
            cause = f"{failed[0].label} says: {failed[0].skipped_sets[index].message}"
            if sum(any(answer.input_set == index for answer in run.answers) for run in runs) > 1:
                notes.append(f"{title}, was not checked on {labels}; {cause}")
            else:
                kind = "such values" if index == workload.wide_set else "that size"
                notes.append(f"{title}, was not checked, since the model may not accept {kind}; {cause}")
    return notes

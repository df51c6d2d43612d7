"""Decides whose fault a failure on an extra input set is, since the model itself may not accept such inputs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lockstep._base.diagnostics import Caution, Diagnostic, Note, Undecided
from lockstep._engines.discovery import plain_engine
from lockstep._onnx.second_sizes import symbolic_dimensions
from lockstep._runner.backend_run import BackendRun
from lockstep._workload.extra_sets import Trial, fixed_size
from lockstep._workload.workload import Workload


def _is_valid(index: int, runs: Sequence[BackendRun], workload: Workload, trial: Trial) -> bool | None:
    """Says whether the model accepts the set, or returns None if that cannot be told."""
    answered = {run.engine for run in runs if any(answer.input_set == index for answer in run.answers)}
    failures = {run.engine: run.answers.failures[index] for run in runs if index in run.answers.failures}
    if plain_engine().name in answered:
        return True
    if any(run.opener.artifact.format == "onnx" for run in runs):
        inputs = workload.input_sets[index]
        model = workload.model_for(runs[0].label, index)
        if (refusal := trial(model, inputs, workload.input_sets[0])) is not None:
            return not refusal
    if answered & failures.keys():  # One build of an engine runs what another fails on.
        return True
    is_refused_by_all = not answered and all(one.status in ("error", "unsupported") for one in failures.values())
    return False if is_refused_by_all else None


def _settle(index: int, runs: Sequence[BackendRun], workload: Workload, trial: Trial) -> Iterator[Diagnostic]:
    failed = {run: run.answers.failures[index] for run in runs if index in run.answers.failures}
    title, message = workload.titles[index], next(iter(failed.values())).message
    is_valid = _is_valid(index, runs, workload, trial)
    if is_valid:
        for run, failure in failed.items():
            if failure.status == "unsupported":
                # As with the model itself, only an engine that was not asked for by name may refuse it.
                kind = Undecided.SET_REFUSED if workload.spec.backends else Caution.SET_EXCUSED
                yield kind.of(run.label, title=title, message=failure.message)
            elif run.is_running:
                run.fail(run.answers.failures.pop(index).placed(title))
        return
    # What the others gave for inputs that may be invalid means nothing.
    for run in (run for run in runs if run not in failed):
        run.answers.drop(index)
    if is_valid is None:
        yield Undecided.SET_IN_DOUBT.of(*(run.label for run in failed), title=title, message=message)
    elif index in workload.resized_sets:
        dimensions = symbolic_dimensions(workload.model, workload.shapes)
        sizes = {one.name: one.size for one in dimensions if one.name in workload.resized_sets[index]}
        yield fixed_size(workload.spec, sizes, message, *(run.label for run in runs))
    else:
        yield Note.SET_NOT_ACCEPTED.of(title=title, message=message)


def settle_extra_sets(workload: Workload, runs: Sequence[BackendRun], trial: Trial) -> Iterator[Diagnostic]:
    """Fails the backends that broke on valid inputs, and drops the outputs for inputs that may be invalid."""
    # The case's own model comes first, since it says which values are valid.
    runs = sorted((run for run in runs if run.answers), key=lambda run: run.label in workload.other_models)
    for index in workload.extra_sets:
        groups = defaultdict(list)
        for run in runs:
            # Each file may have a size built in.
            file = (run.model.sha256, run.opener.artifact.format) if index in workload.resized_sets else None
            groups[file].append(run)
        for group in groups.values():
            if any(index in run.answers.failures for run in group):
                yield from _settle(index, group, workload, trial)

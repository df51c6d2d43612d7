"""Checks Lockstep's own rewrite of a model, so that no engine is blamed for it."""

from collections.abc import Iterator, Sequence

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import BackendFailure
from lockstep._check.answers import Answer, ExtraRuns
from lockstep._check.cross_check import CrossCheck
from lockstep._check.pairs import PairChecker
from lockstep._engines.discovery import plain_engine
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.noise_meter import NoiseMeter
from lockstep._workload.workload import Workload


class FaultyRewrite(BackendFailure):
    def __init__(self, fault: str) -> None:
        message = f"Lockstep's rewrite of the model is at fault, and not the engine, so please report it: {fault}"
        super().__init__("error", message)


def _check(workload: Workload, run: BackendRun, meter: NoiseMeter) -> Diagnostic | None:
    """Runs both forms on one engine. Fails the backend if they differ, and returns a note if one does not run."""
    answers: dict[str, list[Answer]] = {"original": [], run.label: []}
    for index in dict.fromkeys(answer.input_set for answer in run.answers):
        inputs = workload.input_sets[index]
        if (original := meter.plain_run(workload.model_for(run.label, index), inputs)) is not None:
            if (rewritten := meter.plain_run(run.opener.running_model(inputs), inputs)) is None:
                return Note.REWRITE_UNCHECKED.of(run.label, engine=plain_engine().name, what="it")
            answers["original"].append(Answer(index, original))
            answers[run.label].append(Answer(index, rewritten))
    if not answers["original"]:
        return Note.REWRITE_UNCHECKED.of(run.label, engine=plain_engine().name, what="the original")
    checker = PairChecker(workload, ExtraRuns(noisy=meter.runs))
    for name, verdict in checker.check(answers, run.label, "original").items():
        if verdict.comparison.difference:
            run.fail(FaultyRewrite(f"output {name!r}: {verdict.comparison.difference}"))
            run.answers.clear()
            break
    return None


def check_rewrites(
    workload: Workload, runs: Sequence[BackendRun], check: CrossCheck, meter: NoiseMeter
) -> Iterator[Diagnostic]:
    """Fails each backend whose rewrite is faulty, and yields a note for each that cannot be checked.

    A rewrite needs no further check if its outputs agree with those of the original.
    """
    rewritten = [run for run in runs if run.opener.rewrite and run.answers]
    labels = {run.label for run in rewritten}
    confirmed = {label for pair in check.pairs if pair.agrees and {*pair.labels} - labels for label in pair.labels}
    for run in rewritten:
        if run.label not in confirmed and (note := _check(workload, run, meter)):
            yield note

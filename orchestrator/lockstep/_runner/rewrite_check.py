"""Checks Lockstep's own rewrite of a model, so that no engine is blamed for it."""

from collections.abc import Sequence

from lockstep._base.diagnostics import Note
from lockstep._base.errors import BackendFailure
from lockstep._check.cross_check import CrossCheck
from lockstep._check.pairs import Answer, ExtraRuns, PairChecker
from lockstep._engines.discovery import plain_engine
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.noise_meter import NoiseMeter
from lockstep._workload.workload import Workload


def _fault(workload: Workload, run: BackendRun, meter: NoiseMeter) -> str:
    """Runs both forms on one engine, and says how they differ."""
    answers: dict[str, list[Answer]] = {"original": [], run.label: []}
    for index in dict.fromkeys(answer.input_set for answer in run.answers):
        inputs = workload.input_sets[index]
        if (original := meter.plain_run(workload.model_for(run.label, index), inputs)) is not None:
            if (rewritten := meter.plain_run(run.running_model(inputs), inputs)) is None:
                run.notes.append(Note.REWRITE_UNCHECKED.of(engine=plain_engine().name, what="it"))
                return ""
            answers["original"].append(Answer(index, original))
            answers[run.label].append(Answer(index, rewritten))
    if not answers["original"]:
        run.notes.append(Note.REWRITE_UNCHECKED.of(engine=plain_engine().name, what="the original"))
        return ""
    checker = PairChecker(workload, ExtraRuns(lambda *_: None, meter.runs))
    found = {name: one.comparison.difference for name, one in checker.check(answers, run.label, "original").items()}
    return next((f"output {name!r}: {difference}" for name, difference in found.items() if difference), "")


def drop_faulty_rewrites(workload: Workload, runs: Sequence[BackendRun], check: CrossCheck, meter: NoiseMeter) -> bool:
    """Turns each result that rests on a faulty rewrite into an error, and says whether there was one.

    A rewrite needs no further check if its outputs agree with those of the original.
    """
    rewritten = [run for run in runs if run.rewrite and run.answers]
    labels = {run.label for run in rewritten}
    confirmed = {label for pair in check.pairs if pair.agrees and {*pair.labels} - labels for label in pair.labels}
    for run in rewritten:
        if run.label not in confirmed and (fault := _fault(workload, run, meter)):
            message = f"Lockstep's rewrite of the model is at fault, and not the engine, so please report it: {fault}"
            run.failure, run.has_faulty_rewrite = BackendFailure("error", message), True
            run.answers, run.rounds = [], []
    return any(run.has_faulty_rewrite for run in rewritten)

"""Finds the mismatches of Lockstep's own compiler that the engine beneath it does not have."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import BackendFailure
from lockstep._check.answers import Answer, ExtraRuns
from lockstep._check.cross_check import CrossCheck
from lockstep._check.pairs import PairChecker
from lockstep._engines.backends import Backend
from lockstep._engines.discovery import engine_named
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.opener import Opener
from lockstep._runtime.pool import ServicePool
from lockstep._workload.trials import Trials
from lockstep._workload.workload import Workload

_OF_THE_DEVICE = ("target", "mcpu", "tracker", "proxy", "server", "key", "device-timeout")


def plain_backend(backend: Backend, engine: str) -> Backend:
    """Returns the same release or build as a backend of `engine`, untuned and for the same device."""
    assert backend.engine
    text = backend.text.replace(backend.engine.name, engine, 1)
    options = {name: value for name, value in backend.options.items() if name in _OF_THE_DEVICE}
    return replace(backend, text=text, engine=engine_named(engine), options=options, records=None, files={})


def _build(backend: Backend) -> object:
    return (
        backend.engine,
        backend.version,
        backend.wheel,
        backend.image,
        backend.model,
        backend.options,
        backend.records,
    )


def _answers_beneath(run: BackendRun, engine: str, runs: Sequence[BackendRun], pool: ServicePool) -> list[Answer]:
    """Returns what that engine gives for the same model and inputs. It is started if the case lacks it."""
    backend = plain_backend(run.backend, engine)
    for other in runs:
        if _build(other.backend) == _build(backend) and other.answers:
            return [*other.answers]
    answers = []
    with contextlib.suppress(BackendFailure), contextlib.ExitStack() as sessions:
        opener = Opener(backend, pool.helper(backend), run.opener.workload, Trials([one.backend for one in runs], pool))
        sessions.callback(pool.dismiss, backend)
        first = sessions.enter_context(opener.open_first(run.prepared.threads if run.prepared else 0, lambda _: None))
        for index in dict.fromkeys(answer.input_set for answer in run.answers):
            inputs = opener.workload.input_sets[index]
            session = first if opener.serves(first, inputs) else sessions.enter_context(opener.open_other(inputs))
            answers.append(Answer(index, session.infer(inputs)))
    return answers


def own_faults(
    workload: Workload, check: CrossCheck, runs: Sequence[BackendRun], pool: ServicePool, extra: ExtraRuns
) -> list[Diagnostic]:
    """Blames a backend that differs from another engine, or from the expected outputs, where the one beneath agrees."""
    notes = []
    answers = {run.label: [*run.answers] for run in runs}
    for run in runs if check.groups else ():
        if not (engine := run.backend.engine and run.backend.engine.extends) or not run.model.files:
            continue
        pairs = (pair.labels for pair in check.pairs if pair.differences and run.label in pair.labels)
        family = {one.label for one in runs if one.engine in (engine, run.engine)}
        if not (witness := next((label for pair in pairs for label in pair if label not in family), None)):
            continue
        faults = {label: {x.tensor for x in found.faults} for label, found in check.layers.items() if found.checked}
        beneath_labels = [
            one.label for one in runs if _build(one.backend) == _build(plain_backend(run.backend, engine))
        ]
        if any(faults.get(run.label, set()) - faults[label] for label in beneath_labels if label in faults):
            notes.append(Note.OWN_FAULT.of(run.label, engine=engine, witness=witness))
            continue
        theirs = answers.get(witness) or [Answer(*one) for one in enumerate(workload.expected)]
        beneath = _answers_beneath(run, engine, runs, pool)
        if not {one.input_set for one in beneath} >= {one.input_set for one in run.answers}:
            continue
        checker = PairChecker(workload, extra)
        ours, base = (
            any(
                x.comparison.difference
                for x in checker.check({witness: theirs, run.label: y}, run.label, witness).values()
            )
            for y in (answers[run.label], beneath)
        )
        if ours and not base:
            notes.append(Note.OWN_FAULT.of(run.label, engine=engine, witness=witness))
    return notes

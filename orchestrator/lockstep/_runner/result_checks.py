"""Draws diagnostics from how a case's backends ended, and from what each had to do to run the model."""

import itertools
from collections.abc import Iterator, Sequence

from lockstep._base.diagnostics import Diagnostic, Finding, Note, Undecided
from lockstep._schema.differences import fallbacks_beyond
from lockstep._schema.report import Result


def missing_results(results: Sequence[Result], *, are_named: bool) -> Iterator[Diagnostic]:
    """Only a default backend is excused, and only if it refuses the model or has no build for this platform."""
    # A build for another machine has done what was asked of it once it is exported.
    exported = [result.label for result in results if result.status == "unavailable" and result.export]
    missing = [result for result in results if result.status != "ok" and result.label not in exported]
    may_excuse = not are_named and len(results) - len(missing) >= 2
    yield from map(Note.ONLY_EXPORTED.of, exported)
    for result in missing:
        is_excused = may_excuse and (result.status == "unsupported" or result.cause == "platform")
        yield (Note.EXCUSED if is_excused else Undecided.NO_RESULT).of(result.label)


def _job(result: Result) -> object:
    return result.engine, result.model_sha256, result.format


def _build(result: Result) -> object:
    # Nothing but its address tells one running service's build from another's.
    return result.version, result.build, result.backend if result.launcher == "remote" else None


def one_sided_fallbacks(results: Sequence[Result]) -> Iterator[Diagnostic]:
    """Finds each fallback that one build of an engine needs, and another does not."""
    ran = [result for result in results if result.status == "ok"]
    for ours, theirs in itertools.permutations(ran, 2):
        if _job(ours) != _job(theirs) or _build(ours) == _build(theirs):
            continue
        if ours.refusal and not theirs.refusal:
            yield Finding.REWRITE_ON_ONE_BUILD.of(ours.label, others=[theirs.label])
        if names := fallbacks_beyond(ours, theirs):
            yield Finding.FALLBACK_ON_ONE_BUILD.of(ours.label, others=[theirs.label], names=names)


def leaks(results: Sequence[Result]) -> Iterator[Diagnostic]:
    """Finds each backend whose memory grows. That is no fault of today's if only its baseline's does."""
    for result in (result for result in results if result.leak_mb_per_call):
        kind = Note.OLD_LEAK if result.is_baseline else Finding.LEAK
        yield kind.of(result.label, mb=result.leak_mb_per_call)

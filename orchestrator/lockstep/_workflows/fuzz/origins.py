"""Finds the release that brought each fault. All faults of a backend share the releases that are set up."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from packaging.version import Version

from lockstep._base.cache import scratch_folder
from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.tensor_files import read_npz
from lockstep._engines.backends import Backend
from lockstep._fuzz.evaluation import evaluated
from lockstep._fuzz.oracle import Oracle
from lockstep._fuzz.sample import Sample
from lockstep._runtime.environments.releases import list_releases
from lockstep._runtime.pool import ServicePool
from lockstep._runtime.shared_worker import SharedWorker
from lockstep._schema.fuzzing import FuzzFinding, Origin
from lockstep._workflows.bisect.releases import at_release
from lockstep._workflows.fuzz.plan import Plan

# Without an older release among the backends, the search goes this far back.
_MOST_RELEASES = 8
_KINDS = {"crashed": "crash", "timeout": "hang"}


@dataclass
class _Search:
    finding: FuzzFinding
    sample: Sample
    first_bad: str
    # The fault came with one of these, the oldest first, or else with `first_bad`.
    untried: list[str]
    last_good: str | None = None

    def shows_on(self, worker: SharedWorker) -> bool:
        outcome, kind = worker.run(self.sample.model(), self.sample.inputs), self.finding.cause.kind
        if isinstance(outcome, BackendFailure):
            return _KINDS.get(outcome.status, "refusal") == kind
        return kind == "wrong" and bool(Oracle(self.sample).differences(outcome, self.sample.expected))

    def note(self, release: str, *, shows: bool) -> None:
        index = self.untried.index(release)
        if shows:
            self.first_bad, self.untried = release, self.untried[:index]
        else:
            self.last_good, self.untried = release, self.untried[index + 1 :]


def _earlier_releases(backend: Backend, others: Sequence[Backend], platform: str) -> list[str]:
    assert backend.engine
    last = Version(backend.version)
    usable = (one.version for one in list_releases(backend.engine, platform) if not one.is_yanked)
    earlier = [name for name in usable if Version(name) < last and not Version(name).is_prerelease]
    named = [Version(one.version) for one in others if one.engine == backend.engine and Version(one.version) < last]
    return [name for name in earlier if Version(name) >= min(named)] if named else earlier[-_MOST_RELEASES:]


def _search(backend: Backend, searches: Sequence[_Search], plan: Plan, services: ServicePool) -> Iterator[Diagnostic]:
    while waiting := [one for one in searches if one.untried]:
        # Most faults are old, so the oldest release is tried first.
        first = waiting[0]
        release = first.untried[len(first.untried) // 2 if first.last_good else 0]
        older, asked = at_release(backend, release), [one for one in waiting if release in one.untried]
        try:
            with contextlib.closing(services), scratch_folder() as folder:
                services.build([older])
                with services.progress.step(f"Trying {len(asked)} of the findings on {older.text}"):
                    worker = SharedWorker(older, services, folder, plan.spec.timing)
                    for one in asked:
                        one.note(release, shows=one.shows_on(worker))
        except (BackendFailure, UsageError) as failure:
            yield Note.RELEASE_SKIPPED.of(older.text, message=str(failure))
            for one in (one for one in asked if release in one.untried):
                one.untried.remove(release)


def find_origins(
    findings: Sequence[FuzzFinding], folder: Path, plan: Plan, services: ServicePool
) -> Iterator[Diagnostic]:
    """Sets the origin of each finding that is an engine's. `folder` holds their reproducers."""
    for backend in plan.spec.backends:
        own = [
            one
            for one in findings
            if one.cause.backends == [backend.label] and one.owner == "engine" and not one.origin
        ]
        if own and (not backend.engine or backend.wheel or backend.image):
            yield Note.NO_RELEASES.of(backend.label)
        elif own:
            releases = _earlier_releases(backend, plan.spec.backends, services.launcher.platform)
            samples = (
                evaluated(
                    Sample.of(
                        onnx.load(folder / one.id / "model.onnx"),
                        read_npz(folder / one.id / "inputs.npz", "its inputs"),
                    )
                )
                for one in own
            )
            searches = [
                _Search(one, sample, backend.version, [*releases]) for one, sample in zip(own, samples, strict=True)
            ]
            yield from _search(backend, searches, plan, services)
            for one in searches:
                one.finding.origin = Origin(first_bad=one.first_bad, last_good=one.last_good)

"""Builds each backend's series from the reports, and marks its steps."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep._base.diagnostics import Caution, Diagnostic, Finding, of_kind
from lockstep._base.errors import UsageError
from lockstep._base.text import shape_text
from lockstep._render import ratios
from lockstep._render.scenarios import series_title
from lockstep._render.sentences import add, sentence
from lockstep._schema.differences import changed_environment
from lockstep._schema.history import Entry, History, Series, Step
from lockstep._schema.report import Case, Result
from lockstep._stats.costs import LOAD, MEMORY
from lockstep._stats.steps import find_steps
from lockstep._workflows.compare.generated_text import text_change, went_on_differently
from lockstep._workflows.compare.input_sets import shared_sets
from lockstep._workflows.compare.outputs import StoredNoise, output_changes
from lockstep._workflows.history.reading import StoredCase, dated_reports, stored_cases

_NOT_RUN = "not run"
# Memory is so steady that every new package would make a step, and load time drifts with the machine.
_LEAST_STEPS = {"speed": 1, "memory": 1.05, "load": 1.1}
_STEP_WORDS = {
    "speed": ("faster", "slower"),
    "memory": ("less memory", "more memory"),
    "load": ("quicker to load", "slower to load"),
}


@dataclass(frozen=True)
class _Sighting:
    """Points at one result in one report."""

    stored: StoredCase
    index: int

    @property
    def result(self) -> Result:
        return self.stored.case.results[self.index]


def _labels(case: Case) -> list[str]:
    """Returns the labels without their versions where that leaves them distinct, so that a series outlives a pin."""
    labels = [result.label for result in case.results]
    bare = [x.label.replace(f"@{x.version}", "", 1) if x.label == x.backend else x.label for x in case.results]
    return [short if bare.count(short) == 1 else label for short, label in zip(bare, labels, strict=True)]


def _changes(old: _Sighting, new: _Sighting) -> dict[str, Any]:
    """Returns the fields of a step that say what else changed there."""
    cases = old.stored.case, new.stored.case
    changes = changed_environment(old.result, new.result)
    if (shapes := [[one.shape for one in case.inputs] for case in cases])[0] != shapes[1]:
        was, now = (", ".join(map(shape_text, one)) for one in shapes)
        changes["inputs"] = was, now
    of_first = changed_environment(*(case.results[0] for case in cases)) if new.index else {}
    reference_changes = {name: pair for name, pair in of_first.items() if changes.get(name) != pair}
    return {"changes": changes, "reference_changes": reference_changes}


def _output_change(old: _Sighting, new: _Sighting) -> str:
    """Says how the outputs changed beyond rounding, if both runs had the same model and inputs."""
    if old.stored.outputs_json[old.index] == new.stored.outputs_json[new.index]:
        return ""
    was, now = old.result, new.result
    if was.model_sha256 != now.model_sha256:
        return ""
    cases = old.stored.case, new.stored.case
    found = []
    if went_on_differently(*cases, was, now):
        found = [text_change(was, now, is_reference=not (old.index or new.index))]
    else:
        with contextlib.suppress(UsageError):
            shared = shared_sets(*cases, is_first_shared=was.inputs_sha256 == now.inputs_sha256)
            found = output_changes(was, now, shared, {}, [], StoredNoise.of(was.model_sha256, *cases)).diagnostics
    return next(map(sentence, of_kind(found, Finding.OUTPUT_CHANGED)), "")


def _state(result: Result) -> str:
    """Returns the status, or what is wrong with a result that ran."""
    has_no_rate = result.status == "ok" and result.throughput and not result.throughput.samples_per_s
    return "over its limit on latency at every rate" if has_no_rate else result.status


@dataclass
class _Tracker:
    series: Series
    last: _Sighting | None = None
    last_ok: _Sighting | None = None
    state: str = ""
    # These are keyed by the index of a report, and say what changed since the result before.
    changes: dict[int, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.costs = {
            cost: Series(case=self.series.case, label=self.series.label, figure=cost.name) for cost in (MEMORY, LOAD)
        }

    def stop(self, report: int, case: Case) -> None:
        """Notes a report in which the case gave no result at all."""
        if self.state != _NOT_RUN:
            text = f"it was {self.state}, and is {_NOT_RUN}: {case.error or case.summary}"
            self.series.steps.append(Step(kind="status", report=report, text=text))
        self.state = _NOT_RUN

    def add(self, report: int, new: _Sighting) -> None:
        series, result, last = self.series, new.result, self.last
        if last and self.state != _state(result):
            message = f": {result.message}" if result.message else ""
            text = f"it was {self.state}, and is {_state(result)}{message}"
            # What a backend learns only by running is missing from the side that did not run.
            known: dict[str, Any] = {
                name: {k: x for k, x in found.items() if all(x)} for name, found in _changes(last, new).items()
            }
            series.steps.append(Step(kind="status", report=report, text=text, **known))
        self.last = new
        self.state = _state(result)
        if result.status != "ok":
            return
        if old := self.last_ok:
            if any((changes := _changes(old, new)).values()):
                self.changes[report] = changes
            text = _output_change(old, new)
            if not text and new.index and (old.result.agrees, result.agrees) in ((True, False), (False, True)):
                text = f"it {'now agrees' if result.agrees else 'no longer agrees'} with {new.stored.case.reference}"
            series.steps += [Step(kind="outputs", report=report, text=text, **changes)] if text else []
        self.last_ok = new
        speed = result.vs_reference
        # The first of several backends has no line of its own, since the others are measured against it.
        time = speed.ratio if speed else result.time_ms if len(new.stored.case.results) == 1 else None
        # Under load, these follow the best set-up, which may be another every night.
        costs = [] if result.throughput else [(x, cost.typical(result)) for cost, x in self.costs.items()]
        for one, value in ((series, time), *costs):
            if value:
                one.reports.append(report)
                one.values.append(value)

    def finished(self, series: Series) -> Series:
        for index, factor in find_steps(series.values):
            if (size := max(factor, 1 / factor)) >= _LEAST_STEPS[series.figure]:
                text = f"{ratios.factor(size)} {_STEP_WORDS[series.figure][factor > 1]}"
                # A cached run has no load time, so the change may lie in any report since the value before.
                since = (self.changes.get(x) for x in range(series.reports[index], series.reports[index - 1], -1))
                changes = next(filter(None, since), {})
                step = Step(kind=series.figure, report=series.reports[index], factor=factor, text=text, **changes)
                series.steps.append(step)
        series.steps.sort(key=lambda step: step.report)
        return series


def _sightings(stored: StoredCase) -> Iterator[tuple[tuple[str, str, str | None], _Sighting]]:
    labels = _labels(stored.case)
    for index, label in enumerate(labels):
        yield (series_title(stored.case), label, labels[0] if index else None), _Sighting(stored, index)


def _stopped(trackers: Iterable[_Tracker], case: Case) -> Iterator[_Tracker]:
    """Yields the series of a case that has no results. Its title may lack what only those would tell."""
    for tracker in trackers:
        if tracker.last and (tracker.last.stored.case.name, tracker.last.stored.case.scenario) == (
            case.name,
            case.scenario,
        ):
            yield tracker


def read_history(folder: Path) -> History:
    found, trackers = History(), dict[object, _Tracker]()
    left_out = list[Diagnostic]()
    for created, path in dated_reports(folder, left_out):
        try:
            cases = stored_cases(path)
        except UsageError as error:
            left_out.append(Caution.REPORT_LEFT_OUT.of(message=str(error)))
            continue
        for stored in cases:
            for key, sighting in _sightings(stored):
                if key not in trackers:
                    trackers[key] = _Tracker(Series(case=key[0], label=key[1], reference=key[2]))
                trackers[key].add(len(found.reports), sighting)
            for tracker in () if stored.case.results else _stopped(trackers.values(), stored.case):
                tracker.stop(len(found.reports), stored.case)
        found.reports.append(Entry(path=path.relative_to(folder).as_posix(), created=created.isoformat()))
    add(found, *left_out)
    if not found.reports:
        raise UsageError("; ".join([f"{folder} holds no report that can be read", *found.notes[:1]]))
    found.series = [x for one in trackers.values() if (x := one.finished(one.series)).values or x.steps]
    found.cost_series = [one.finished(x) for one in trackers.values() for x in one.costs.values() if x.values]
    return found

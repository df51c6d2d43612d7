"""Implements `lockstep compare`, which joins two stored reports on case name and label."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from lockstep._base.errors import FINDING, NO_RESULT, OK, UsageError, choices
from lockstep._base.text import listed
from lockstep._schema.comparison import Comparison, Entry
from lockstep._schema.differences import changed_environment
from lockstep._schema.files import read_report, report_path
from lockstep._schema.report import Case, Result
from lockstep._stats.across_runs import Runs, incomparable, movement, of_first_tokens, slow_calls_change, speed_change
from lockstep._stats.gates import standing
from lockstep._workflows.compare.input_sets import fewer_sets_note, shared_sets
from lockstep._workflows.compare.joining import joined
from lockstep._workflows.compare.outputs import StoredNoise, output_changes, saved_outputs
from lockstep._workflows.import_log.reading import names_one_figure

# Changes of these are the machine's, and reach every backend. A backend with no others can be the control.
_OF_THE_MACHINE = {"kernel", "cpuset", "cpu quota"}


@dataclass(frozen=True)
class Gates:
    """Holds the limits that decide what counts as a regression."""

    tolerances: Mapping[str | None, float] = field(default_factory=dict)
    max_slowdown: float | None = None
    strict: bool = False
    # This many speeds are compared in all.
    comparisons: int = 1


def _cpu(result: Result) -> str | None:
    return result.device or (result.host.cpu if result.host else None)


class _CaseComparer:
    def __init__(self, old: Case, new: Case, folders: tuple[Path, Path], gates: Gates, is_one_cpu: bool) -> None:
        self._old, self._new, self._folders, self._gates, self._is_one_cpu = old, new, folders, gates, is_one_cpu
        before, after = ({result.label: result for result in case.results} for case in (old, new))
        self._before, self._after = before, after
        self._both = {
            label: Runs(result, after[label])
            for label, result in before.items()
            if label in after and result.status == after[label].status == "ok"
        }
        known = [runs for runs in self._both.values() if not (runs.old.log or runs.new.log)]
        is_first_shared = all(runs.old.inputs_sha256 == runs.new.inputs_sha256 for runs in known)
        self._input_sets = shared_sets(old, new, is_first_shared=is_first_shared)
        for was, now in ((runs.old.log, runs.new.log) for runs in self._both.values()):
            if was and now and not names_one_figure(was.latency_key, now.latency_key):
                raise UsageError(
                    f"case {old.name!r}: the old log's latency is its {was.latency_key!r}, and the new one's is its "
                    f"{now.latency_key!r}: import both with the same --latency-key"
                )
        self._control = self._choose_control()

    def _choose_control(self) -> str | None:
        """Returns the label of the unchanged backend that moved least."""
        timed = {label: runs for label, runs in self._both.items() if runs.old.latency_ms and runs.new.latency_ms}
        unchanged = [
            label
            for label, runs in timed.items()
            if changed_environment(runs.old, runs.new).keys() <= _OF_THE_MACHINE
            # A service on another machine says nothing of this one's drift.
            and all(other.new.host == runs.new.host or not other.new.host for other in timed.values())
        ]
        if len(timed) < 2 or not self._is_one_cpu:
            return None
        return min(unchanged, key=lambda label: abs(movement(timed[label])), default=None)

    def entries(self) -> list[Entry]:
        entries = {label: self._entry(label) for label in self._before | self._after}
        reference = entries.get(self._new.reference or "")
        is_anchored = self._old.reference == self._new.reference and (not reference or reference.outputs != "changed")
        for label, runs in self._both.items():
            entry, agreement = entries[label], (runs.old.agrees, runs.new.agrees)
            is_newly_off = agreement == (True, False) and is_anchored
            if entry.outputs == "changed" and agreement == (False, True) and is_anchored:
                entry.outputs, entry.regressions = "mended", []
                entry.notes.append(f"its outputs changed, and now agree with {self._new.reference}")
            # The run had whole outputs to go by. But a tolerance that is given now has the last word.
            elif entry.outputs in ("agree", "unclear") and is_newly_off and not self._gates.tolerances:
                entry.outputs = "changed"
                entry.regressions.append(f"it no longer agrees with {self._new.reference}")
            self._judge_speed(entry, runs)
        return list(entries.values())

    def _entry(self, label: str) -> Entry:
        old, new = self._before.get(label), self._after.get(label)
        entry = Entry(case=self._old.name, label=label)
        entry.old_status, entry.new_status = (result.status if result else None for result in (old, new))
        if not old:
            (entry.notes if self._old.results else entry.unclear).append("it is in the new report only")
        elif not new:
            has_new_labels = bool(self._after.keys() - self._before)
            hint = "; backends are matched by label, as in -b mine=tvm@0.26.0" if has_new_labels else ""
            (entry.regressions if old.status == "ok" else entry.notes).append(f"it has vanished{hint}")
        elif label in self._both:
            entry.environment = changed_environment(old, new)
            if new.refusal and not old.refusal:
                entry.regressions.append(f"it now refuses the model, and runs only a rewrite of it: {new.refusal}")
            elif old.refusal and not new.refusal:
                entry.notes.append("it no longer refuses the model as it is given")
            if not (old.log or new.log):  # A board's log has no outputs.
                self._judge_outputs(entry, old, new)
        else:
            # What a backend learns only by running is missing from the side that did not run.
            entry.environment = {name: pair for name, pair in changed_environment(old, new).items() if all(pair)}
            is_worse = old.status == "ok" or (old.status == "unsupported" and new.status in ("error", "crashed"))
            text = f"it was {old.status}, and is {new.status}{f': {new.message}' if new.message else ''}"
            if new.status == "ok" and new.agrees is False:
                entry.regressions.append(f"{text}, but differs from {self._new.reference}")
            elif new.status == "ok" and old.status != "unsupported":
                entry.unclear.append(f"{text}, so there is nothing to compare it with")
            else:
                (entry.regressions if is_worse else entry.notes).append(text)
        return entry

    def _judge_outputs(self, entry: Entry, old: Result, new: Result) -> None:
        saved = [saved_outputs(result, folder) for result, folder in zip((old, new), self._folders, strict=True)]
        noise = StoredNoise.of(old.model_sha256, self._old, self._new)
        if 0 not in self._input_sets:  # The saved outputs are those of the first set.
            saved = []
            entry.notes.append(fewer_sets_note(self._old, self._new, self._input_sets))
        # A skipped set has no fingerprint, so those after it are not at their set's index.
        end = min([*old.skipped_sets, *new.skipped_sets], default=math.inf)
        input_sets = [index for index in self._input_sets if index < end]
        found = output_changes(old, new, input_sets, self._gates.tolerances, saved, noise)
        entry.unclear += found.doubts
        entry.notes += found.notes
        entry.regressions += found.differences
        if found.unknown:
            entry.unclear.append(f"the reports do not show whether {listed([*map(repr, found.unknown)])} changed")
        if found.differences or found.unknown:
            entry.outputs = "changed" if found.differences else "unclear"
        else:
            entry.outputs = "identical" if found.is_identical else "agree"

    def _judge_speed(self, entry: Entry, runs: Runs) -> None:
        if self._old.measure != self._new.measure:
            entry.unclear.append(f"its speed is unclear: it was {self._old.measure}, and is {self._new.measure}")
            return
        if runs.old.latency_ms and runs.new.throughput and not runs.new.latency_ms:
            entry.regressions.append("it no longer meets the limit on latency")
        if not (runs.old.latency_ms and runs.new.latency_ms):
            return
        if not self._is_one_cpu or _cpu(runs.old) != _cpu(runs.new) or runs.old.threads != runs.new.threads:
            entry.speed = incomparable(runs)
            unlike = "thread counts" if "threads" in entry.environment else "CPUs"
            entry.unclear.append(f"its speed is unclear across {unlike}")
            return
        entry.control = self._control
        if entry.label == self._control:
            entry.speed = incomparable(runs)
            return
        percent, count = self._gates.max_slowdown, self._gates.comparisons
        control = self._both[self._control] if self._control else None
        entry.speed, gated = speed_change(runs, control), speed_change(runs, control, count)
        by_verdict = {"slower": "beyond", "unclear": "undecided"}.get(gated.verdict, "within")
        state = by_verdict if percent is None else standing(gated, percent)
        slow_calls = slow_calls_change(runs, entry.speed, count)
        if runs.new.generation:
            start = speed_change(of_first_tokens(runs), control and of_first_tokens(control), count)
            if start.verdict == "slower" and (percent is None or standing(start, percent) == "beyond"):
                entry.regressions.append(f"it takes {start.ratio:.2f} times as long to the first token")
        if state == "beyond":
            entry.regressions.append(f"it takes {gated.ratio:.2f} times as long")
        elif slow_calls and slow_calls[1].ratio > 1 + (percent or 0) / 100:
            entry.regressions.append(f"it takes {slow_calls[1].ratio:.2f} times as long{slow_calls[0]}")
        elif state == "undecided":
            remedy = "run old and new side by side"
            if not self._control:
                remedy += ", or add an unchanged backend to both runs"
            entry.unclear.append(f"its speed is unclear, since separate runs drift: {remedy}")


def _without_results(old: Case, new: Case | None) -> Entry:
    entry = Entry(case=old.name)
    if not old.results and (not new or not new.results):
        entry.notes.append("it ran in neither report")
    else:
        entry.regressions.append(f"the case has vanished{f': {new.summary}' if new else ''}")
    return entry


def compare_reports(old_path: Path, new_path: Path, gates: Gates) -> Comparison:
    old, new = read_report(old_path), read_report(new_path)
    names = {output.name for case in old.cases + new.cases for result in case.results for output in result.outputs}
    if unknown := [name for name in gates.tolerances if name and name not in names]:
        advice = choices(unknown[0], sorted(names))
        raise UsageError(f"--tolerance: the reports have no output {unknown[0]!r}: {advice}")
    folders = (report_path(old_path).parent, report_path(new_path).parent)
    gates = replace(gates, comparisons=sum(bool(one.rounds) for case in old.cases for one in case.results) or 1)
    (pairs, later), entries = joined(old.cases, new.cases), []
    for case, successor in pairs:
        if successor and successor.results:
            entries += _CaseComparer(case, successor, folders, gates, old.host.cpu == new.host.cpu).entries()
        else:
            entries.append(_without_results(case, successor))
    entries += [Entry(case=case.name, notes=["the case is in the new report only"]) for case in later]
    if any(entry.regressions for entry in entries):
        return Comparison(verdict="regression", exit_code=FINDING, entries=entries)
    if not any(entry.outputs or entry.new_status == "ok" for entry in entries):  # Nothing ran, so nothing is known.
        return Comparison(verdict="unclear", exit_code=FINDING if gates.strict else NO_RESULT, entries=entries)
    if any(entry.unclear for entry in entries):
        return Comparison(verdict="unclear", exit_code=FINDING if gates.strict else OK, entries=entries)
    return Comparison(verdict="no regression", exit_code=OK, entries=entries)

"""Implements `lockstep compare`, which joins two stored reports on case name and label."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from lockstep._base.diagnostics import Diagnostic, Finding, Kind, Note, Undecided
from lockstep._base.errors import FINDING, OK, UsageError, choices
from lockstep._config.specs import CaseSpec, Request, TimingSpec
from lockstep._render.sentences import add
from lockstep._schema.comparison import Comparison, Entry
from lockstep._schema.differences import changed_environment, fallbacks_beyond
from lockstep._schema.files import read_report, report_path
from lockstep._schema.renamed_engines import rename_engines
from lockstep._schema.report import Case, Result
from lockstep._schema.verdicts import judge
from lockstep._stats.across_runs import Runs, movement
from lockstep._stats.costs import LOAD, MEMORY
from lockstep._stats.gates import cost_gate
from lockstep._workflows.compare.generated_text import text_change, went_on_differently
from lockstep._workflows.compare.input_sets import fewer_sets_note, shared_sets
from lockstep._workflows.compare.joining import joined
from lockstep._workflows.compare.outputs import OutputChanges, StoredNoise, output_changes, saved_outputs
from lockstep._workflows.compare.speed import SpeedJudge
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
    # This has the limits on memory and on load time.
    timing: TimingSpec = field(default_factory=TimingSpec)


def gates_of(request: Request) -> Gates:
    spec = request.applied_to(CaseSpec())
    return Gates(spec.check.tolerances, spec.timing.max_slowdown, spec.check.strict, timing=spec.timing)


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
        known = [runs for runs in known if not went_on_differently(old, new, runs.old, runs.new)]
        is_first_shared = all(runs.old.inputs_sha256 == runs.new.inputs_sha256 for runs in known)
        self._input_sets = shared_sets(old, new, is_first_shared=is_first_shared)
        for was, now in ((runs.old.log, runs.new.log) for runs in self._both.values()):
            if was and now and not names_one_figure(was.latency_key, now.latency_key):
                raise UsageError(
                    f"case {old.name!r}: the old log's latency is its {was.latency_key!r}, and the new one's is its "
                    f"{now.latency_key!r}: import both with the same --latency-key"
                )
        control = self._both.get(self._choose_control() or "")
        self._speed = SpeedJudge(old, new, is_one_cpu, control, gates.max_slowdown, gates.comparisons)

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
        changes = {label: self._output_changes(runs) for label, runs in self._both.items()}
        of_reference = changes.get(self._new.reference or "")
        is_anchored = self._old.reference == self._new.reference and not (of_reference and of_reference.has_changed)
        entries = {label: self._entry(label) for label in self._before | self._after}
        for label, runs in self._both.items():
            if found := changes[label]:
                self._record_outputs(entries[label], runs, found, is_anchored=is_anchored)
            self._speed.judge(entries[label], runs)
            self._judge_costs(entries[label], runs)
        return list(entries.values())

    def _judge_costs(self, entry: Entry, runs: Runs) -> None:
        """Memory and load time are shown, and fail only a gate that is set."""
        is_alike = self._old.measure == self._new.measure and self._old.mix == self._new.mix
        is_alike &= _set_up(runs.old) == _set_up(runs.new)
        compared = [cost for cost in (MEMORY, LOAD) if is_alike and (self._is_one_cpu or cost is MEMORY)]
        entry.memory, entry.load = (
            x.across_runs(runs.old, runs.new) if x in compared else None for x in (MEMORY, LOAD)
        )
        for cost in (MEMORY, LOAD):
            if (percent := cost.limit(self._gates.timing)) is not None:
                found = cost.across_runs(runs.old, runs.new, self._gates.comparisons) if cost in compared else None
                add(entry, *cost_gate(cost, found, percent, "the new run", "the old one"))
        if runs.new.leak_mb_per_call and not runs.old.leak_mb_per_call:
            add(entry, Finding.NOW_LEAKS.of(mb=runs.new.leak_mb_per_call))

    def _entry(self, label: str) -> Entry:
        old, new = self._before.get(label), self._after.get(label)
        entry = Entry(case=self._old.name, label=label)
        entry.old_status, entry.new_status = (result.status if result else None for result in (old, new))
        if old and new:
            changes = changed_environment(old, new)
            # What a backend learns only by running is missing from the side that did not run.
            entry.environment = {name: pair for name, pair in changes.items() if label in self._both or all(pair)}
            add(entry, *(_fallbacks(old, new) if label in self._both else [self._status_change(old, new)]))
        elif old:
            has_new_labels = bool(self._after.keys() - self._before)
            kind = Finding.BACKEND_VANISHED if old.status == "ok" else Note.ONLY_IN_OLD
            add(entry, kind.of(new_labels=has_new_labels))
        elif self._old.results:
            add(entry, Note.ONLY_IN_NEW.of())
        else:
            add(entry, Undecided.NO_BASELINE.of(old=self._old.verdict, new=entry.new_status, message=""))
        return entry

    def _status_change(self, old: Result, new: Result) -> Diagnostic:
        kind: Kind
        if new.status == "ok" and new.agrees is False:
            kind = Finding.RUNS_BUT_DIFFERS
        elif old.status == "ok" or (old.status == "unsupported" and new.status in ("error", "crashed")):
            kind = Finding.STATUS_WORSE
        elif new.status == "ok":
            kind = Note.STATUS if _cannot_run(old) else Undecided.NO_BASELINE
        else:
            kind = Note.STATUS if _cannot_run(new) else Undecided.FAILS_IN_BOTH
        return kind.of(old=old.status, new=new.status, message=new.message, reference=self._new.reference)

    def _output_changes(self, runs: Runs) -> OutputChanges | None:
        old, new = runs.old, runs.new
        if old.log or new.log:  # A board's log has no outputs.
            return None
        if went_on_differently(self._old, self._new, old, new):
            is_reference = self._old.reference == old.label and self._new.reference == new.label
            return OutputChanges([text_change(old, new, is_reference=is_reference)], is_identical=False)
        saved = [saved_outputs(result, folder) for result, folder in zip((old, new), self._folders, strict=True)]
        noise = StoredNoise.of(old.model_sha256, self._old, self._new)
        has_first = 0 in self._input_sets  # The saved outputs are those of the first set.
        found = output_changes(old, new, self._input_sets, self._gates.tolerances, saved if has_first else [], noise)
        if not has_first:
            found.diagnostics.append(fewer_sets_note(self._old, self._new, self._input_sets))
        if (self._old.only_timed or self._new.only_timed) and not found.has_changed:
            found.diagnostics.append(Undecided.ONLY_TIMED.of())
        return found

    def _record_outputs(self, entry: Entry, runs: Runs, found: OutputChanges, *, is_anchored: bool) -> None:
        agreement = (runs.old.agrees, runs.new.agrees) if is_anchored else None
        reference = self._new.reference
        if found.has_changed and agreement == (False, True):
            entry.outputs = "mended"
            add(entry, Note.MENDED.of(reference=reference))
            return
        add(entry, *found.diagnostics)
        is_unclear = any(one.severity == "undecided" for one in found.diagnostics)
        # The outputs are bit for bit the old ones, on every set that the new run had.
        is_same_as_before = found.is_identical and not is_unclear and len(self._input_sets) >= self._new.input_sets
        if found.has_changed:
            entry.outputs = "changed"
        # The run had whole outputs to go by. But a tolerance that is given now has the last word.
        elif agreement == (True, False) and not self._gates.tolerances and not is_same_as_before:
            entry.outputs = "changed"
            add(entry, Finding.NO_LONGER_AGREES.of(reference=reference))
        elif is_unclear:
            entry.outputs = "unclear"
        else:
            entry.outputs = "identical" if found.is_identical else "agree"


def _set_up(result: Result) -> tuple[int | None, ...]:
    """Returns what memory and load time depend on, besides the engine."""
    served = result.throughput
    return (served.instances, served.threads, served.batch_size) if served else (result.threads,)


def _cannot_run(result: Result) -> bool:
    """Says whether it is no accident that a backend has no result."""
    return result.status == "unsupported" or result.cause == "platform" or bool(result.export)


def _fallbacks(old: Result, new: Result) -> Iterator[Diagnostic]:
    if new.refusal and not old.refusal:
        yield Finding.NOW_REFUSES.of(refusal=new.refusal)
    elif old.refusal and not new.refusal:
        yield Note.NO_LONGER_REFUSES.of()
    if names := fallbacks_beyond(new, old):
        yield Finding.NOW_FALLS_BACK.of(names=names)


def _of_case(name: str, diagnostic: Diagnostic) -> Entry:
    add(entry := Entry(case=name), diagnostic)
    return entry


def compare_reports(old_path: Path, new_path: Path, gates: Gates) -> Comparison:
    old, new = read_report(old_path), read_report(new_path)
    for report in (old, new):
        rename_engines(report.cases)
        for case in report.cases:
            case.drop_baselines()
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
        elif case.results:
            entries.append(_of_case(case.name, Finding.CASE_VANISHED.of(summary=successor and successor.summary)))
        else:
            entries.append(_of_case(case.name, Undecided.NOTHING_RAN.of()))
    entries += [_of_case(case.name, Note.CASE_ONLY_IN_NEW.of()) for case in later]
    diagnostics = [one for entry in entries for one in entry.diagnostics]
    if not any(entry.outputs or entry.new_status == "ok" for entry in entries):
        diagnostics.append(Undecided.NOTHING_RAN.of())
    exit_code = judge(diagnostics, strict=gates.strict).exit_code
    if judge(diagnostics).exit_code == FINDING:
        return Comparison(verdict="regression", exit_code=exit_code, entries=entries)
    is_clear = judge(diagnostics, strict=True).exit_code == OK
    return Comparison(verdict="no regression" if is_clear else "unclear", exit_code=exit_code, entries=entries)

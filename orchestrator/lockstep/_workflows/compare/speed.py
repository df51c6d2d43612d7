"""Decides whether a backend's speed changed between two reports."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lockstep._base.diagnostics import Caution, Diagnostic, Finding, Undecided
from lockstep._render.sentences import add
from lockstep._schema.comparison import Entry
from lockstep._schema.measurements import Ratio
from lockstep._schema.report import Case, Result
from lockstep._stats.across_runs import Runs, incomparable, of_first_tokens, slow_calls_change, speed_change
from lockstep._stats.gates import Standing, standing
from lockstep._stats.noise import disturbances

_SIDE_BY_SIDE = "run old and new side by side, as --against does"
# Load can make a baseline take several times as long, and a slowdown of that size can then hide behind it.
_MOST_DISTURBANCE = 4


def _cpu(result: Result) -> str | None:
    return result.device or (result.host.cpu if result.host else None)


def _load(side: str, results: Sequence[Result]) -> list[str]:
    names = {Caution.OTHER_LOAD.value: "other load", Caution.STOLEN_LOAD.value: "the hypervisor"}
    return [f"{names[one.kind]} took {one.facts['cpus']:.1f} CPUs in the {side} run" for one in disturbances(results)]


@dataclass(frozen=True)
class SpeedJudge:
    old: Case
    new: Case
    is_one_cpu: bool
    # This is the backend that did not change, by which the machine's drift is known.
    control: Runs | None
    percent: float | None
    comparisons: int

    def judge(self, entry: Entry, runs: Runs) -> None:
        if self.old.measure != self.new.measure:
            add(entry, self._unclear(f"it was {self.old.measure}, and is {self.new.measure}", "measure both alike"))
        elif self.old.mix != self.new.mix:
            add(entry, self._unclear("the two mixes differ", "give both the same --inputs, --dim and --seed"))
        elif runs.old.latency_ms and runs.new.throughput and not runs.new.latency_ms:
            add(entry, Finding.LIMIT_NO_LONGER_MET.of())
        elif not (runs.old.latency_ms and runs.new.latency_ms):
            add(entry, self._unclear("a report has no time for it", _SIDE_BY_SIDE))
        elif not self.is_one_cpu or _cpu(runs.old) != _cpu(runs.new) or runs.old.threads != runs.new.threads:
            entry.speed = incomparable(runs)
            unlike = "thread counts" if "threads" in entry.environment else "CPUs"
            add(entry, self._unclear(f"the runs had different {unlike}", _SIDE_BY_SIDE))
        else:
            entry.control = self.control.new.label if self.control else None
            entry.speed = incomparable(runs) if runs is self.control else speed_change(runs, self.control)
            if runs is not self.control:
                self._gate(entry, runs, entry.speed)

    def _unclear(self, cause: str, remedy: str) -> Diagnostic:
        """Without a gate, unclear speed fails nothing."""
        kind = Caution.SPEED_NOT_COMPARED if self.percent is None else Undecided.OPEN_SPEED_GATE
        return kind.of(cause=cause, remedy=remedy, percent=self.percent)

    def _standing(self, found: Ratio) -> Standing:
        if self.percent is not None:
            return standing(found, self.percent)
        return "beyond" if found.verdict == "slower" else "undecided" if found.verdict == "unclear" else "within"

    def _figures(self, runs: Runs, median: Ratio) -> Iterator[tuple[str, Ratio, Standing]]:
        """Yields each figure that is gated: words that qualify it, its ratio and its standing."""
        gated = speed_change(runs, self.control, self.comparisons)
        yield "", gated, self._standing(gated)
        if runs.new.generation:
            control = self.control and of_first_tokens(self.control)
            start = speed_change(of_first_tokens(runs), control, self.comparisons)
            yield " to the first token", start, self._standing(start)
        slow_calls = slow_calls_change(runs, median, self.comparisons)
        if slow_calls and slow_calls[1].ratio > 1 + (self.percent or 0) / 100:
            yield *slow_calls, "beyond"

    def _gate(self, entry: Entry, runs: Runs, median: Ratio) -> None:
        figures = [*self._figures(runs, median)]
        is_one_run = runs.old.rounds == runs.new.rounds
        of_old, of_new = _load("old", self.old.results), _load("new", self.new.results)
        if (of_old or of_new) and not is_one_run:
            entry.speed = incomparable(runs)
            # Load only ever slows a run, but it slows a control too.
            factor = _MOST_DISTURBANCE if of_old or self.control else 1
            limit = 1 + (self.percent or 0) / 100
            if not all(ratio.high and ratio.high * factor <= limit for _, ratio, _ in figures):
                add(entry, self._unclear(" and ".join(of_old + of_new), "measure again on a quiet machine"))
        elif beyond := [(words, ratio) for words, ratio, state in figures if state == "beyond"]:
            add(entry, Finding.SLOWER.of(ratio=beyond[0][1].ratio, figure=beyond[0][0]))
        elif any(state == "undecided" for *_, state in figures):
            more = "" if self.control else ", or add an unchanged backend to both runs"
            add(entry, self._unclear("separate runs drift", _SIDE_BY_SIDE + more))

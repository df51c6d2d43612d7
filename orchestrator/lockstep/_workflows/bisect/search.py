"""Searches for the first release or commit that differs from an earlier one in outputs, speed, memory or load time."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from lockstep._base.diagnostics import Caution, Finding, Undecided, of_kind
from lockstep._render import ratios
from lockstep._render.sentences import add, sentence
from lockstep._schema.bisection import Bisection, Step, Subject
from lockstep._schema.differences import changed_packages
from lockstep._schema.measurements import Ratio
from lockstep._schema.report import Case, Result
from lockstep._schema.verdicts import judge

# Runs two releases side by side: the old one, the new one, and whether as `stock`. It may raise NotBuilt.
RunPair = Callable[[str, str, bool], Case]
# A change that is less than this share of the whole is not the one that the user is looking for.
_MINOR_SHARE = 0.25
_TITLES = {"outputs": "outputs", "speed": "speed", "memory": "peak memory", "load": "load time"}
_MORE_TIME = "raise --max-time, or use a quieter machine"


class NotBuilt(Exception):
    """Says that a commit gave no wheel."""

    def __init__(self, version: str, reason: str) -> None:
        super().__init__(reason)
        self.version = version


class Bisector:
    """Fills in `found` as it goes. `quick` are the releases that are cheap to set up, which are tried first."""

    def __init__(
        self, found: Bisection, run_pair: RunPair, package: str, quick: Collection[str], *, strict: bool = False
    ) -> None:
        self._found, self._run_pair, self._package, self._quick = found, run_pair, package, quick
        self._strict, self._clean_summary = strict, list[str]()
        self._results: dict[str, Result] = {}
        self._last_case: Case | None = None

    def search(self, *, try_stock: bool) -> None:
        found = self._found
        self._search(try_stock=try_stock)
        found.exit_code = judge(found.diagnostics, strict=self._strict).exit_code
        found.is_unclear = bool(of_kind(found.diagnostics, Undecided.ENDS_UNCLEAR))
        serious = [one.text for one in found.diagnostics if judge([one], strict=self._strict).exit_code]
        first = [one.text for one in of_kind(found.diagnostics, Finding.FIRST_CHANGED)]
        found.summary = "; ".join(dict.fromkeys([*first, *self._clean_summary, *serious]))

    def _search(self, *, try_stock: bool) -> None:
        found = self._found
        whole = self._widest_step()
        if whole is None or whole.verdict == "skipped":
            add(found, Undecided.NO_PAIR_RAN.of(unit=found.unit))
            return
        if all(self._results[end].status != "ok" for end in (whole.old, whole.new)):
            add(found, Undecided.NEITHER_END_RUNS.of(reason=whole.reason))
            return
        if whole.verdict != "changed":
            self._conclude_no_change(whole)
            return
        unchanged, change, baseline = whole.old, whole, self._results[whole.old].status
        while between := self._between(unchanged, change.new):
            candidates = [version for version in between if version in self._quick] or between
            step = self._step(whole.old, candidates[(len(candidates) - 1) // 2])
            if (now := self._results[whole.old]).status != baseline:
                add(found, Undecided.UNSTEADY_BASELINE.of(version=whole.old, old=baseline, new=now.status))
                return
            if step.verdict == "skipped":
                found.skipped.setdefault(step.new, step.reason)
            elif self._has_changed(step, whole):
                change = step
            else:
                unchanged = step.new
        self._conclude(unchanged, change)
        if change.ratio and whole.ratio and _share(change.ratio, whole.ratio) < 1 - _MINOR_SHARE:
            words = {"speed": _worded(whole.ratio, found.on), "unit": found.unit, "on": _TITLES[found.on]}
            add(found, Caution.LATER_CHANGE.of(last=whole.new, version=change.new, output=None, **words))
        if try_stock:
            stock = self._step(unchanged, change.new, stock=True)
            found.stock_changes = {"changed": True, "unchanged": False}.get(stock.verdict)

    def _between(self, old: str, new: str, *, with_skipped: bool = False) -> Sequence[str]:
        releases = self._found.releases
        inside = releases[releases.index(old) + 1 : releases.index(new)]
        return [version for version in inside if with_skipped or version not in self._found.skipped]

    def _widest_step(self) -> Step | None:
        while len(left := [version for version in self._found.releases if version not in self._found.skipped]) > 1:
            step = self._step(left[0], left[-1])
            if not {step.old, step.new} & self._found.skipped.keys():
                return step
        return None

    def _has_changed(self, step: Step, whole: Step) -> bool:
        if not (step.ratio and whole.ratio):
            if step.verdict == "unclear":
                add(self._found, Undecided.RELEASE_UNCLEAR.of(version=step.new, counted="unchanged", remedy=""))
            return step.verdict == "changed"
        share = _share(step.ratio, whole.ratio)
        if step.verdict == "changed":
            if share < _MINOR_SHARE:
                speed = _worded(step.ratio, self._found.on)
                add(self._found, Caution.MINOR_CHANGE.of(version=step.new, speed=speed, last=whole.new))
            return share >= _MINOR_SHARE
        # `same` reaches to 5%, which the whole change may not.
        if step.verdict == "unchanged" and not (step.ratio.low or 0) <= whole.ratio.ratio <= (step.ratio.high or 0):
            return False
        counted = "changed" if share > 0.5 else "unchanged"
        add(self._found, Undecided.RELEASE_UNCLEAR.of(version=step.new, counted=counted, remedy=_MORE_TIME))
        return share > 0.5

    def _conclude_no_change(self, whole: Step) -> None:
        found, case = self._found, self._last_case
        assert case
        old, new = whole.old, whole.new
        if whole.verdict == "unclear":
            remedy = _MORE_TIME if found.on != "outputs" else ""
            add(
                found,
                Undecided.ENDS_UNCLEAR.of(on=_TITLES[found.on], old=old, new=new, reason=whole.reason, remedy=remedy),
            )
        else:
            self._clean_summary = [
                f"comparing the {_TITLES[found.on]} of {old} and {new} found no change: {whole.reason}"
            ]
            # Whatever limits the comparison of the two ends limits this result too.
            add(found, *(one for one in case.diagnostics if one.severity in ("undecided", "warning")))
        if found.skipped:
            add(
                found,
                Undecided.RELEASES_SKIPPED.of(count=len(found.skipped), total=len(found.releases), unit=found.unit),
            )
        if of_kind(case.diagnostics, Finding.MISMATCH):
            add(found, Finding.OUTPUTS_CHANGED_TOO.of(old=old, new=new))
        add(found, *(x for x in case.diagnostics if x.severity == "finding" and x.kind != Finding.MISMATCH))

    def _conclude(self, unchanged: str, change: Step) -> None:
        found = self._found
        found.last_unchanged, found.first_changed = unchanged, change.new
        earlier = found.releases[: found.releases.index(change.new)]
        has_passed_over = any(step.verdict == "changed" and step.new in earlier for step in found.steps)
        title = _TITLES[found.on]
        what = f"with a large part of the change in {title}" if has_passed_over else f"whose {title} changed"
        version = f"{change.new} ({found.commits[change.new]})" if found.commits else change.new
        facts = {"engine": found.engine, "unit": found.unit, "what": what, "reason": change.reason}
        add(found, Finding.FIRST_CHANGED.of(version=version, output=None, **facts))
        if hidden := self._between(unchanged, change.new, with_skipped=True):
            add(found, Undecided.MAY_BE_EARLIER.of(versions=[*hidden]))
        found.changed_packages = changed_packages(self._results[unchanged], self._results[change.new])
        found.changed_packages.pop(self._package, None)

    def _step(self, old: str, new: str, *, stock: bool = False) -> Step:
        try:
            case = self._last_case = self._run_pair(old, new, stock)
        except NotBuilt as failure:
            self._found.skipped[failure.version] = str(failure)
            self._found.steps.append(Step(old=old, new=new, stock=stock, verdict="skipped", reason=str(failure)))
            return self._found.steps[-1]
        verdict, reason = _judge(case, self._found.on)
        if stock and all(result.status != "ok" for result in case.results):
            verdict = "skipped"
        ratio = _ratio_of(case.results[1], self._found.on) if case.results else None
        speed, cost = (ratio, None) if self._found.on == "speed" else (None, ratio)
        self._found.steps.append(
            Step(old=old, new=new, stock=stock, verdict=verdict, reason=reason, speed=speed, cost=cost)
        )
        if not stock:
            for version, result in zip((old, new), case.results, strict=False):
                self._results[version] = result
                if result.status not in _judged(self._found.on):
                    self._found.skipped[version] = f"{result.status}: {result.message}"
        return self._found.steps[-1]


def _share(part: Ratio, whole: Ratio) -> float:
    """Returns how much of a change `part` makes up. It is negative if it goes the other way."""
    return math.log(part.ratio) / math.log(whole.ratio)


def _judged(subject: Subject) -> tuple[str, ...]:
    """Refusing a model, or crashing on it, is something that a release does. Not installing is not."""
    return ("ok", "unsupported", "error", "crashed") if subject == "outputs" else ("ok",)


def _ratio_of(result: Result, subject: Subject) -> Ratio | None:
    return {"speed": result.vs_reference, "memory": result.memory_ratio, "load": result.load_ratio}.get(subject)


def _worded(found: Ratio, subject: Subject) -> str:
    return ratios.speed(found) if subject == "speed" else f"{ratios.amount(found)} the {_TITLES[subject]}"


def _judge(case: Case, subject: Subject) -> tuple[Literal["changed", "unchanged", "unclear", "skipped"], str]:
    if not case.results:
        return "skipped", case.summary
    old, new = case.results
    if failed := next((result for result in (old, new) if result.status not in _judged(subject)), None):
        return "skipped", f"{failed.label} is {failed.status}: {failed.message}"
    if subject != "outputs":
        if not (found := _ratio_of(new, subject)):
            return "unclear", f"the {_TITLES[subject]} was not measured"
        reason = f"{_worded(found, subject)} against {old.label}"
        if found.verdict in ("faster", "slower"):
            return "changed", reason
        return "unchanged" if found.verdict == "same" else "unclear", reason
    if old.status != new.status:
        return "changed", f"it was {old.status}, and is {new.status} ({new.message or old.message})"
    if old.status != "ok":
        return "unchanged", f"both are {old.status} ({new.message})"
    if bool(old.refusal) != bool(new.refusal):
        verb = "starts" if new.refusal else "stops"
        return "changed", f"it {verb} refusing the model as it is given ({new.refusal or old.refusal})"
    pair = next(pair for pair in case.agreement if pair.labels == (old.label, new.label))
    if pair.agrees is not False and (fallbacks := of_kind(case.diagnostics, Finding.FALLBACK_ON_ONE_BUILD)):
        return "changed", sentence(fallbacks[0])
    if pair.agrees is None:
        return "unclear", case.summary
    return ("unchanged", "they agree") if pair.agrees else ("changed", next(iter(pair.differences), case.summary))

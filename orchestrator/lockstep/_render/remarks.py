"""Gathers the warnings and notes of a report, so that each is said once, with the cases that it applies to."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lockstep._base.text import listed
from lockstep._render import ratios, wording
from lockstep._schema.report import Case

Kind = Literal["warning", "note"]

# Earlier releases stored this warning. No p99 is shown from so few samples, so it has nothing to warn of.
_OBSOLETE = "too few samples for p99"
# These warnings differ between cases only in the groups of their pattern. Each has an opening that fits all cases.
_VARYING = {
    r"other load took (\S+ CPUs)": "other load took CPU time",
    r"the hypervisor gave (\S+ CPUs)": "the hypervisor gave CPU time",
    r"(.+)'s time varies by (\d+%)": "a backend's time varies",
    r"the speed of (.+) is unclear": "a backend's speed is unclear",
}


@dataclass(frozen=True)
class Remark:
    kind: Kind
    text: str
    # This names the cases that it applies to. It is empty for a remark that stands with its case.
    where: str = ""

    def __str__(self) -> str:
        return f"{self.text} ({self.where})" if self.where else self.text


def of_case(case: Case) -> list[Remark]:
    shown = [x for r in case.results for x in (r.vs_reference, r.mean_vs_reference, r.tail_vs_reference)]
    warnings = [Remark("warning", line) for line in case.warnings if not line.startswith(_OBSOLETE)]
    notes = [Remark("note", line) for line in (*ratios.legend(shown), *wording.remarks(case))]
    return [*dict.fromkeys(warnings + notes)]


def _generalised(remark: Remark) -> tuple[Remark, str]:
    """Splits a remark into what cases may share, and what is this case's own."""
    for pattern, opening in _VARYING.items():
        if remark.kind == "warning" and (found := re.match(pattern, remark.text)):
            return Remark(remark.kind, opening + remark.text[found.end() :]), " by ".join(found.groups())
    return remark, ""


def where(some: Sequence[str], names: Sequence[str]) -> str:
    """Says which of the cases these are, in the fewest words."""
    others = [name for name in names if name not in some]
    if not others:
        return "in all cases"
    return f"in all cases but {listed(others)}" if len(others) < len(some) - 1 else f"in {listed([*some])}"


@dataclass(frozen=True)
class Gathered:
    # These apply to several cases.
    shared: list[Remark]
    # There is a list for each case, of those that apply to it alone.
    own: list[list[Remark]]


def gathered(cases: Sequence[Case]) -> Gathered:
    groups: dict[Remark, list[tuple[int, Remark, str]]] = defaultdict(list)
    for place, case in enumerate(cases):
        for remark in of_case(case):
            general, detail = _generalised(remark)
            groups[general].append((place, remark, detail))
    found = Gathered([], [[] for _ in cases])
    for general, group in sorted(groups.items(), key=lambda item: item[0].kind != "warning"):
        places = [*dict.fromkeys(place for place, _, _ in group)]
        if len(places) == 1:
            found.own[places[0]].extend(remark for _, remark, _ in group)
        elif len({remark for _, remark, _ in group}) == 1:
            cases_of = where([cases[place].name for place in places], [case.name for case in cases])
            found.shared.append(Remark(general.kind, group[0][1].text, cases_of))
        else:
            details = "; ".join(f"{cases[place].name}: {detail}" for place, _, detail in group)
            found.shared.append(Remark(general.kind, general.text, details))
    return found


def of_suite(cases: Sequence[Case]) -> list[Remark]:
    """Returns every remark with its cases, the warnings first."""
    found = gathered(cases)
    own = [Remark(x.kind, x.text, f"in {case.name}") for case, some in zip(cases, found.own, strict=True) for x in some]
    return sorted(found.shared + own, key=lambda remark: remark.kind != "warning")

"""Gathers the warnings and notes of a report, so that each is said once, with the cases that it applies to."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lockstep._base.diagnostics import Caution, Diagnostic, Note
from lockstep._base.text import listed
from lockstep._render import ratios, wording
from lockstep._render.sentences import filled, sentence
from lockstep._schema.report import Case
from lockstep._schema.verdicts import VERDICTS

Kind = Literal["warning", "note"]

# Such diagnostics differ between cases only in a detail. Each has a sentence that fits all cases, and the detail.
_VARYING: dict[str, tuple[str, str]] = {
    Caution.OTHER_LOAD: (
        "other load took CPU time during the timing: stop it, or move the run to free CPUs with taskset",
        "{cpus:.1f} CPUs",
    ),
    Caution.STOLEN_LOAD: (
        "the hypervisor gave CPU time to other load during the timing: use dedicated cores",
        "{cpus:.1f} CPUs",
    ),
    Caution.DRIFT: (
        "a backend's time varies between rounds: use a quiet machine with the performance governor",
        "{backends} by {share:.0%}",
    ),
    Note.LAYERS_CHECKED: ("layers were checked on their own inputs", "{checked} of {layers}"),
    Note.UNCLEAR_SPEED: ("a backend's speed is unclear: raise --max-time or --iterations", "{backends}"),
    Note.SAVES_ARITHMETIC: (
        "some results beat the roofline by doing less than the plain float32 work that it counts",
        "{backends}",
    ),
}


@dataclass(frozen=True)
class Remark:
    kind: Kind
    text: str
    # This names the cases that it applies to. It is empty for a remark that stands with its case.
    where: str = ""
    # These are the sentence that it shares with other cases, and its own detail, if it has one.
    parts: tuple[str, str] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.text} ({self.where})" if self.where else self.text


def _remark(diagnostic: Diagnostic, opening: str = "") -> Remark:
    shared, detail = _VARYING.get(diagnostic.kind, ("", ""))
    kind: Kind = "warning" if diagnostic.severity == "warning" else "note"
    return Remark(kind, opening + sentence(diagnostic), parts=(shared, filled(detail, diagnostic)) if shared else None)


def _of_results(case: Case) -> Iterator[Remark]:
    """Backends with the same kind of note on one output share a line, which has the largest of their errors."""
    on_outputs = defaultdict(list)
    for result in case.results:
        for one in result.diagnostics:
            if one.output is None:
                yield _remark(one, f"{result.label}: ")
            else:
                on_outputs[one.output, one.kind if one.facts else one.text].append(one)
    for (output, _), group in on_outputs.items():
        labels = listed([label for one in group for label in one.backends])
        yield _remark(max(group, key=lambda one: one.facts.get("rel_rms") or 0), f"{labels}: output {output!r}: ")


def of_case(case: Case) -> list[Remark]:
    shown = [x for r in case.results for x in (r.vs_reference, r.mean_vs_reference, r.tail_vs_reference)]
    shown += [x for r in case.results if r.baseline or case.compares_costs for x in (r.memory_ratio, r.load_ratio)]
    elsewhere = (
        *VERDICTS,
        Note.PROBABLY_WRONG,
        Note.OUTVOTED,
        Note.OWN_FAULT,
        Note.THROUGH_IMPORTER,
        Note.EXPORT_DIFFERS,
    )
    own = [_remark(x) for x in case.diagnostics if x.severity in ("warning", "note") and x.kind not in elsewhere]
    derived = [Remark("note", line) for line in (*ratios.legend(shown), *wording.remarks(case))]
    return sorted(dict.fromkeys([*own, *derived, *_of_results(case)]), key=lambda remark: remark.kind != "warning")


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
            text, detail = remark.parts or (remark.text, "")
            groups[Remark(remark.kind, text)].append((place, remark, detail))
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

"""Gathers a report's warnings and notes, and says which of them can change a decision. Each is said once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from lockstep._base.diagnostics import Caution, Diagnostic, Note
from lockstep._base.text import listed
from lockstep._render import ranking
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
# These say how the run went about its work. The figures and intervals that are shown allow for them already.
_ROUTINE = (
    Caution.DRIFT,
    Note.ASSUMED_SIZES,
    Note.FITTED_INPUTS,
    Note.FOLDER_LABELS,
    Note.LAYERS_CHECKED,
    Note.ONE_INPUT_SET,
    Note.OTHER_SIZES,
    Note.OWN_PROCESSOR,
    Note.RECORDINGS,
    Note.ROUNDING,
    Note.RUNS_NATIVELY,
    Note.SAVES_ARITHMETIC,
    Note.TIES,
    Note.TIES_BEFORE,
    Note.UNCLEAR_SPEED,
    Note.UNCOUNTED,
)
_ASSUMED = "some intervals rest mostly on an assumed spread between processes and runs, which one run cannot measure"


@dataclass(frozen=True)
class Remark:
    kind: Kind
    text: str
    # This names the cases that it applies to. It is empty for a remark that stands with its case.
    where: str = ""
    # These are the sentence that it shares with other cases, and its own detail, if it has one.
    parts: tuple[str, str] | None = field(default=None, compare=False)
    # It changes no decision, so the terminal shows it only with --verbose, and a page does not put it first.
    is_routine: bool = False

    def __str__(self) -> str:
        return f"{self.text} ({self.where})" if self.where else self.text


def _is_routine(diagnostic: Diagnostic, case: Case) -> bool:
    if diagnostic.severity == "warning" and case.strict:
        return False
    return diagnostic.kind in _ROUTINE or bool(diagnostic.kind == Note.SAMPLES and diagnostic.facts.get("is_whole"))


def _remark(diagnostic: Diagnostic, case: Case, opening: str = "") -> Remark:
    shared, detail = _VARYING.get(diagnostic.kind, ("", ""))
    kind: Kind = "warning" if diagnostic.severity == "warning" else "note"
    parts = (shared, filled(detail, diagnostic)) if shared else None
    return Remark(kind, opening + sentence(diagnostic), parts=parts, is_routine=_is_routine(diagnostic, case))


def on_what_ran(case: Case) -> list[str]:
    """Lists what a result's fields say that must not be overlooked."""
    lines = []
    for result in case.results:
        applies = {
            f"on {result.device}, TF32 on": result.options.get("tf32") == "true",
            "it only simulates int8 in float, so its time says nothing of int8's speed": result.simulates_int8,
            "experimental: Lockstep has had little or no testing on such hardware": result.experimental,
            f"exported to {result.export}": result.export,
        }
        lines += [f"{result.label}: {text}" for text, is_so in applies.items() if is_so]
    return lines


def _on_the_method(case: Case) -> Iterator[str]:
    if any(result.vs_reference and result.vs_reference.assumed for result in case.results):
        yield _ASSUMED
    if any(result.throughput for result in case.results):
        yield "these short runs follow MLPerf's Offline and Server scenarios, but are no MLPerf results"
    for result in case.results:
        if result.options.get("tf32", "true") != "true":
            yield f"{result.label}: on {result.device}, TF32 off"
    loosened = {
        (output.tolerance, output.tolerance_reason)
        for result in case.results
        for output in result.outputs
        if output.tolerance_reason == "given" or (output.tolerance_reason and not result.loss)
    }
    yield from (f"tolerance {value:g} ({reason})" for value, reason in sorted(loosened) if reason != "float32")


def _of_results(case: Case) -> Iterator[Remark]:
    """Backends with the same kind of note on one output share a line, which has the largest of their errors."""
    on_outputs = defaultdict(list)
    for result in case.results:
        for one in result.diagnostics:
            if one.output is None:
                yield _remark(one, case, f"{result.label}: ")
            else:
                on_outputs[one.output, one.kind if one.facts else one.text].append(one)
    for (output, _), group in on_outputs.items():
        labels = listed([label for one in group for label in one.backends])
        largest = max(group, key=lambda one: one.facts.get("rel_rms") or 0)
        yield _remark(largest, case, f"{labels}: output {output!r}: ")


def of_case(case: Case) -> list[Remark]:
    elsewhere = (
        *VERDICTS,
        Note.PROBABLY_WRONG,
        Note.OUTVOTED,
        Note.OWN_FAULT,
        Note.THROUGH_IMPORTER,
        Note.EXPORT_DIFFERS,
    )
    own = [_remark(x, case) for x in case.diagnostics if x.severity in ("warning", "note") and x.kind not in elsewhere]
    derived = [Remark("note", line) for line in on_what_ran(case)]
    for result in (result for result in case.results if result.converter):
        # It matters to whoever deploys this backend, since the engine alone could not read the file.
        line = f"{result.label}: converted from ONNX by {result.converter}"
        derived.append(Remark("note", line, is_routine=result is not ranking.fastest(case)))
    derived += [Remark("note", line, is_routine=True) for line in _on_the_method(case)]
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


def gathered(cases: Sequence[Case], *, routine: bool | None = None) -> Gathered:
    """Returns all remarks, or else only those that are routine or those that are not."""
    groups: dict[Remark, list[tuple[int, Remark, str]]] = defaultdict(list)
    for place, case in enumerate(cases):
        for remark in of_case(case):
            text, detail = remark.parts or (remark.text, "")
            if routine in (None, remark.is_routine):
                groups[replace(remark, text=text)].append((place, remark, detail))
    found = Gathered([], [[] for _ in cases])
    for general, group in sorted(groups.items(), key=lambda item: item[0].kind != "warning"):
        places = [*dict.fromkeys(place for place, _, _ in group)]
        cases_of = where([cases[place].name for place in places], [case.name for case in cases])
        if len(places) == 1:
            found.own[places[0]].extend(remark for _, remark, _ in group)
        elif len({remark for _, remark, _ in group}) == 1:
            found.shared.append(replace(group[0][1], where=cases_of))
        else:
            details = "; ".join(f"{cases[place].name}: {detail}" for place, _, detail in group)
            found.shared.append(replace(general, where=cases_of if routine is False else details))
    return found


def of_cases(cases: Sequence[Case], *, verbose: bool) -> list[Remark]:
    """Returns the remarks that can change a decision, or else all, with the warnings first."""
    found = gathered(cases, routine=None if verbose else False)
    pairs = zip(cases, found.own, strict=True)
    own = [replace(one, where=f"in {case.name}" if len(cases) > 1 else "") for case, some in pairs for one in some]
    return sorted(found.shared + own, key=lambda remark: remark.kind != "warning")

"""Makes a suite's table of cases by backends, for every form of the report."""

from dataclasses import dataclass

from lockstep._render import conclusion, ratios, scenarios, wording
from lockstep._schema.report import Case, Report, Result

PLAIN_CAPTION = "Times are medians (means for a mix). Speeds are against each case's first."
CAPTION = f"{PLAIN_CAPTION} Bold marks the clearly fastest of the backends that agree."


@dataclass(frozen=True)
class Cell:
    time: str = ""
    speed: str = ""
    verdict: str = ""
    caveats: str = ""
    # This is the status of a backend that has no result, or "differs".
    problem: str = ""
    is_fastest: bool = False


@dataclass(frozen=True)
class Row:
    case: Case
    cells: list[Cell]

    @property
    def verdict(self) -> str:
        return wording.standing(self.case)


def labels(report: Report) -> list[str]:
    return [*dict.fromkeys(result.label for case in report.cases for result in case.results)]


def _cell(case: Case, result: Result, fastest: Result | None) -> Cell:
    if result.status != "ok":
        return Cell(problem=result.status)
    return Cell(
        time=scenarios.with_unit(case, result),
        speed=ratios.briefly(result.vs_reference),
        verdict=result.vs_reference.verdict if result.vs_reference else "",
        caveats=", ".join(ratios.caveats(case, result)),
        problem="differs" if result.agrees is False else "",
        is_fastest=result is fastest,
    )


def rows(report: Report) -> list[Row]:
    found, columns = [], labels(report)
    for case in report.cases:
        fastest = conclusion.fastest(case)
        cells = {result.label: _cell(case, result, fastest) for result in case.results}
        found.append(Row(case, [cells.get(label, Cell()) for label in columns]))
    return found

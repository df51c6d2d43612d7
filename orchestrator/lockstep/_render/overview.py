"""Makes a suite's table of cases by backends, for every form of the report."""

from dataclasses import dataclass

from lockstep._render import ranking, ratios, scenarios, times, wording
from lockstep._schema.report import Case, Report, Result

CAPTION = "Speeds are against each case's first backend. Bold marks the clearly fastest of those that agree."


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
    found = times.shown_ratio(case, result)
    return Cell(
        time=scenarios.with_unit(case, result),
        speed=ratios.briefly(found),
        verdict=found.verdict if found else "",
        caveats=", ".join(ratios.caveats(case, result)),
        problem="differs" if result.agrees is False else "",
        is_fastest=result is fastest,
    )


def rows(report: Report) -> list[Row]:
    found, columns = [], labels(report)
    for case in report.cases:
        fastest = ranking.fastest(case)
        cells = {result.label: _cell(case, result, fastest) for result in case.results}
        found.append(Row(case, [cells.get(label, Cell()) for label in columns]))
    return found

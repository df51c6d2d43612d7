"""Words what `layers` has found, for every form of the report."""

import itertools

from lockstep._render import ratios, times, wording
from lockstep._schema.layers import Layer, Layers
from lockstep._schema.report import Case, Report

_MOST_OPERATORS = 4
_LEADERS = 3


def signed(milliseconds: float | None) -> str:
    return "" if milliseconds is None else f"{'−' if milliseconds < 0 else '+'}{wording.figure(abs(milliseconds))}"


def operators(row: Layer) -> str:
    kinds = [kind for kind, _ in itertools.groupby(row.op_types)]
    if len(kinds) > _MOST_OPERATORS:
        kinds = [*kinds[: _MOST_OPERATORS - 1], f"{len(kinds) - _MOST_OPERATORS + 1} more"]
    return "+".join(kinds)


def with_cases(report: Report) -> list[tuple[Layer, Case]]:
    """Returns the rows that were run, in the order of their shares."""
    cases = {case.name: case for case in report.cases if case.results}
    return [(row, cases[row.case]) for row in (report.layers.rows if report.layers else ()) if row.case in cases]


def whole_case(report: Report) -> Case | None:
    names = {row.case for row in report.layers.rows} if report.layers else set()
    return next((case for case in report.cases if case.name not in names), None)


def time_of(case: Case, index: int) -> str:
    result = case.results[index]
    return wording.figure(times.shown_ms(case, result)) if result.latency_ms else result.status


def is_clear(row: Layer) -> bool:
    return row.low_ms is not None and row.high_ms is not None and row.low_ms * row.high_ms > 0


def difference(row: Layer) -> str:
    return signed(row.difference_ms) + ("" if is_clear(row) or row.difference_ms is None else "?")


def share(row: Layer) -> str:
    return "" if row.share is None else wording.percent(row.share)


def caption(found: Layers) -> str:
    first, second = found.backends
    return (
        f"A is {first} and B is {second}, in ms for one call of the layer alone. The difference is B less A over all "
        "its places, with ? where the interval includes 0. A share is of all differences, without their signs."
    )


def table(report: Report) -> list[list[str]]:
    """Returns a header and a row for each layer."""
    rows = [["layer", "node", "count", "A ms", "B ms", "B against A", "difference", "share", "outputs"]]
    for row, case in with_cases(report):
        title, speed = f"{row.number} {operators(row)} ({row.shapes})".removesuffix(" ()"), case.results[1].vs_reference
        figures = [time_of(case, 0), time_of(case, 1), ratios.with_caveats(case, case.results[1], speed)]
        rows.append([title, row.nodes[0], str(row.count), *figures, difference(row), share(row), case.verdict])
    return rows


def explanation(report: Report) -> str:
    """Says which layers lead, and how much of the whole model's difference all of them explain."""
    found, whole = report.layers, whole_case(report)
    if not (found and whole and found.layers_ms is not None):
        return ""
    leaders = [row for row in found.rows[:_LEADERS] if is_clear(row)]
    named = [f"layer {row.number} ({operators(row)}, {signed(row.difference_ms)} ms)" for row in leaders]
    opening = f"The largest clear differences are in {', '.join(named)}. " if named else ""
    together = f"Together the layers differ by {signed(found.layers_ms)} ms"
    if missing := sum(row.difference_ms is None for row in found.rows):
        return f"{opening}{together}, but {missing} of {len(found.rows)} could not be compared."
    if found.explained is None:
        reason = "could not be compared" if found.whole_ms is None else "shows no clear difference for them to explain"
        return f"{opening}{together}, and the whole model {reason}."
    return (
        f"{opening}{together}, which is {found.explained:.0%} of the whole model's {signed(found.whole_ms)} ms. "
        "A layer alone has warm caches, and pays for its own call and its own changes of layout."
    )

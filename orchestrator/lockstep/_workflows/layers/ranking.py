"""Works out what each layer adds to the difference between two backends."""

import math
from collections.abc import Callable, Mapping, Sequence

from lockstep._schema.layers import Layer, Layers
from lockstep._schema.report import Case

_MOST_CONTENDERS, _MOST_CONFIRMATIONS = 4, 3
# These multiply a layer's usual time.
_SECOND_LOOK, _CONFIRMATION = 3, 6


def _difference_ms(case: Case | None, count: int = 1) -> list[float | None]:
    """Returns the second backend's time less the first's, and the ends of its interval. The paired ratio decides."""
    if not (
        case and case.results and (first_ms := case.results[0].time_ms) and (found := case.results[1].vs_reference)
    ):
        return [None] * 3
    return [None if ratio is None else count * first_ms * (ratio - 1) for ratio in (found.ratio, found.low, found.high)]


def rank(found: Layers, whole: Case | None, cases: Mapping[str, Case]) -> list[Layer]:
    """Fills in the figures of the rows that have been timed, and returns the rows, which it sorts."""
    for row in found.rows:
        row.difference_ms, row.low_ms, row.high_ms = _difference_ms(cases.get(row.case), row.count)
    differences = [row.difference_ms for row in found.rows if row.difference_ms is not None]
    total = sum(map(abs, differences))
    for row in found.rows:
        row.share = abs(row.difference_ms) / total if row.difference_ms is not None and total else None
    found.rows.sort(key=lambda row: (-(row.share or 0), row.number))
    found.whole_ms, found.layers_ms = _difference_ms(whole)[0], sum(differences) if differences else None
    speed = whole.results[1].vs_reference if whole and whole.results else None
    is_clear = speed and speed.verdict in ("faster", "slower") and len(differences) == len(found.rows)
    found.explained = (
        found.layers_ms / found.whole_ms if is_clear and found.layers_ms is not None and found.whole_ms else None
    )
    return found.rows


def contenders(rows: Sequence[Layer]) -> Sequence[Layer]:
    """Returns the first of the sorted rows and those that may be as large, unless the first is clearly the largest."""

    def reach(row: Layer) -> tuple[float, float]:
        low, high = (-math.inf, math.inf) if row.low_ms is None or row.high_ms is None else (row.low_ms, row.high_ms)
        return max(low, -high, 0), max(-low, high)

    timed = [row for row in rows if row.difference_ms is not None]
    close = [row for row in timed if reach(row)[1] >= reach(timed[0])[0]]
    return close[:_MOST_CONTENDERS] if len(close) > 1 else []


def settle_first_place(ranked: Callable[[], Sequence[Layer]], time_again: Callable[[Layer, int], None]) -> None:
    """Times the contenders afresh, and then the first until it stays first, since the largest of many is often luck."""
    for row in contenders(ranked()):
        time_again(row, _SECOND_LOOK)
    confirmed: list[Layer] = []
    while (close := contenders(ranked())) and close[0] not in confirmed and len(confirmed) < _MOST_CONFIRMATIONS:
        time_again(close[0], _CONFIRMATION)
        confirmed.append(close[0])

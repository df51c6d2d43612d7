"""Words a ratio of times, with its interval and with whatever voids it."""

from collections.abc import Sequence

from lockstep._render import times
from lockstep._schema.measurements import Ratio
from lockstep._schema.report import Case, Result

TITLE = "speed against the first"


def title(case: Case) -> str:
    return "speed against the old" if times.has_baselines(case) else TITLE


def _factors(values: Sequence[float]) -> list[str]:
    """Formats factors alike. They get a further digit where one is near 1, or where two would look the same."""
    least = min(values)
    digits = 2 if least < 1.25 else 1 if least < 10 else 0
    if digits < 2 and len({f"{value:.{digits}f}" for value in values}) < len(values):
        digits += 1
    return [
        f"{value:.2g}" if value < 0.095 else f"{value:.{min(digits, 2 if value < 10 else 1 if value < 100 else 0)}f}"
        for value in values
    ]


def factor(value: float) -> str:
    return f"{_factors([value])[0]}×"


def inverted(found: Ratio) -> Ratio:
    """Returns the same comparison from the other side."""
    verdict = {"faster": "slower", "slower": "faster"}.get(found.verdict, found.verdict)
    ends = {"low": found.high and 1 / found.high, "high": found.low and 1 / found.low}
    return found.model_copy(update={"ratio": 1 / found.ratio, "verdict": verdict, **ends})


def speed(found: Ratio | None) -> str:
    """Words a ratio, as in "1.6× faster (1.5–1.7)". Where neither side is ahead, it gives the range of the time."""
    if not found:
        return ""
    shown = inverted(found) if found.verdict == "faster" else found
    ends = [shown.low, shown.high] if shown.low and shown.high else []
    if found.verdict in ("same", "unclear"):
        return f"{found.verdict} ({'–'.join(_factors(ends or [shown.ratio]))}× as long)"
    centre, *interval = _factors([shown.ratio, *ends])
    return f"{centre}× {found.verdict}" + (f" ({'–'.join(interval)})" if interval else "")


def amount(found: Ratio | None) -> str:
    """Words a ratio of memory or of load time, as in "1.20× (1.18–1.22)"."""
    if not found:
        return ""
    centre, *ends = _factors([found.ratio, *filter(None, [found.low, found.high])])
    return f"{centre}×" + (f" ({'–'.join(ends)})" if ends else "")


def briefly(found: Ratio | None) -> str:
    """Words a ratio without its interval."""
    if not found:
        return ""
    size = f"{factor(max(found.ratio, 1 / found.ratio))} " if found.verdict in ("faster", "slower") else ""
    return f"{size}{found.verdict}"


def caveats(case: Case, result: Result) -> list[str]:
    """Lists why a result's ratio to the first is no comparison of the two engines."""
    if not result.vs_reference:
        return []
    first = case.results[0]
    found = {
        "simulated int8": result.simulates_int8,
        "against simulated int8": first.simulates_int8 and not result.simulates_int8,
        "other host": result.vs_reference.across_hosts,
        "other device": result.device != first.device,
    }
    return [text for text, applies in found.items() if applies]


def with_caveats(case: Case, result: Result, found: Ratio | None) -> str:
    return ", ".join([speed(found), *caveats(case, result)]) if found else ""

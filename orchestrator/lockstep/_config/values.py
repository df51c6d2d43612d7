"""Reading the values of flags."""

import math
from collections.abc import Iterator, Sequence

from lockstep._base.errors import UsageError

_LARGEST = 1e6


def assignments(flag: str, texts: Sequence[str] | None, example: str) -> Iterator[tuple[str, str]]:
    """Split at the last `=`, since a tensor's name may hold one."""
    seen = set()
    for text in texts or []:
        name, _, value = text.rpartition("=")
        if not name and flag != "--tolerance":
            raise UsageError(f"{flag} {text}: write it as in {flag} {example}")
        if name in seen:
            raise UsageError(f"{flag} {text}: {name or 'it'} is given twice")
        seen.add(name)
        yield name, value


def amount(flag: str, given: str | float, *, zero_allowed: bool) -> float:
    try:
        value = float(given)
    except ValueError:
        value = math.nan
    if not (0 < value <= _LARGEST or (zero_allowed and value == 0)):
        raise UsageError(f"{flag} {given}: give a number {'from' if zero_allowed else 'above'} 0, up to a million")
    return value


def tolerances(texts: Sequence[str] | None) -> dict[str | None, float]:
    """By output, and under None for the rest."""
    given = assignments("--tolerance", texts, "1e-3")
    return {name or None: amount("--tolerance", text, zero_allowed=True) for name, text in given}

"""Builds cases whose speeds and agreement are known."""

import itertools

from rich.console import Console

from lockstep._render.terminal import Terminal
from lockstep._schema.measurements import Ratio
from lockstep._schema.outputs import Pair
from lockstep._schema.report import Case, Report
from lockstep._stats.ratios import speed_verdict
from support import result_of


def ratio_of(value, spread=1.01, **fields):
    low, high = value / spread, value * spread
    return Ratio(ratio=value, low=low, high=high, verdict=speed_verdict(low, high), **fields)


def case_of(times, *, name="case", differing=(), spread=1.01, **fields):
    """Returns a case of backends with these milliseconds. Those in `differing` agree only with each other."""
    first = next(iter(times))
    results = [
        result_of(
            label,
            ms,
            agrees=(label in differing) == (first in differing),
            vs_reference=None if label == first else ratio_of(ms / times[first], spread),
        )
        for label, ms in times.items()
    ]
    pairs = [
        Pair(labels=(a, b), agrees=(a in differing) == (b in differing)) for a, b in itertools.combinations(times, 2)
    ]
    verdict = "mismatch" if differing else "agree"
    return Case(**{"name": name, "reference": first, "verdict": verdict, "agreement": pairs} | fields, results=results)


def report_of(*cases):
    return Report(format=1, cases=[*cases])


def printed(report, width=80, *, verbose=False, **options):
    with (console := Console(width=width, **options)).capture() as captured:
        terminal = Terminal(console, verbose=verbose)
        for case in report.cases:
            (terminal.show_case if len(report.cases) == 1 else terminal.show_in_suite)(case)
        terminal.show_end(report, "out")
    return captured.get()


def in_one_line(report):
    return " ".join(printed(report, verbose=True).split())

"""Makes the table of a case's further figures: the mean, the tails, memory and compile time."""

from collections.abc import Callable, Mapping

from lockstep._render import ratios, times
from lockstep._render.scenarios import words
from lockstep._render.wording import figure, percent
from lockstep._schema.report import Case, Result

MEAN, MEMORY, COMPILE, GFLOPS = "mean ± std ms", "peak MB", "compile s", "GFLOP/s"
ROOFLINE = "of roofline"
# With fewer samples than these, a percentile is only the slowest call.
_FEWEST_SAMPLES = {"p90": 10, "p99": 100}


def _mean(result: Result) -> str:
    if not (latency := result.latency_ms):
        return ""
    mean = figure(latency.mean)
    return f"{mean} ± {latency.std:,.{len(mean.partition('.')[2])}f}" if latency.std else mean


def _percentile(result: Result, name: str) -> str:
    samples = sum(len(one.samples_ms) for one in result.rounds)
    return figure(getattr(result.latency_ms, name, None)) if samples >= _FEWEST_SAMPLES[name] else ""


def _compile(result: Result) -> str:
    if result.compile_s is None:
        return ""
    return f"{'cached ' if result.compile_cached else ''}{seconds(result.compile_s)}"


def roofline_share(result: Result) -> str:
    if result.saves_arithmetic:
        return "saves work"
    return "" if result.roofline_share is None else percent(result.roofline_share)


def seconds(value: float) -> str:
    return "<0.01" if value < 0.01 else f"{value:.2f}" if value < 1 else figure(value)


def _with_prefix(count: int) -> str:
    power = min(len(str(count)) - 1, 14) // 3
    return f"{figure(count / 1000**power)} {'kMGT'[power - 1]}" if power else f"{count} "


def work(case: Case) -> str:
    flops, size = case.flops or 0, case.bytes or 0
    return f"A {words(case).call} does {_with_prefix(flops)}FLOP, and moves at least {_with_prefix(size)}B."


def columns(case: Case) -> dict[str, list[str]]:
    """Returns each column's cells, one for each result. An empty column is left out."""
    cells: dict[str, Callable[[Result], str]] = {
        MEAN: _mean,
        "p90 ms": lambda result: _percentile(result, "p90"),
        "p99 ms": lambda result: _percentile(result, "p99"),
        "first run ms": lambda result: figure(result.first_run_ms),
        MEMORY: lambda result: figure(result.peak_rss_mb),
        COMPILE: _compile,
        GFLOPS: lambda result: figure(times.shown_gflops(case, result)),
        ROOFLINE: roofline_share,
    }
    if words(case).rate_unit:  # Such a scenario gives its own spreads.
        cells = {title: cells[title] for title in (MEMORY, COMPILE)}
    elif case.mix:  # The spread of its times is that of the sizes, and another table has the percentiles.
        cells = {title: cells[title] for title in ("first run ms", MEMORY, COMPILE)}
    found = {title: [*map(cell, case.results)] for title, cell in cells.items()}
    return {title: column for title, column in found.items() if any(column)}


def table(case: Case, found: Mapping[str, list[str]]) -> list[list[str]]:
    """Returns a header and a row for each backend that has a figure, or an empty list where none has."""
    rows = [[result.label, *cells] for result, *cells in zip(case.results, *found.values(), strict=True) if any(cells)]
    return [["backend", *found], *rows] if rows else []


def against_table(case: Case) -> list[list[str]]:
    """Returns the table of what is gated besides the speed, where a run has measured that."""
    has_baselines = times.has_baselines(case)
    if not (has_baselines or case.compares_costs):
        return []
    found = {
        "peak memory": [ratios.amount(result.memory_ratio) for result in case.results],
        "load time": [ratios.amount(result.load_ratio) for result in case.results],
    }
    rows = table(case, {title: column for title, column in found.items() if any(column)})
    return [[f"against the {'old' if has_baselines else 'first'}", *rows[0][1:]], *rows[1:]] if rows else []

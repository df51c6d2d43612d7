"""Flattens the report into rows, for CSV and for a DataFrame."""

import csv
import io
from collections.abc import Mapping

from lockstep._base.text import one_line
from lockstep._render import times, wording
from lockstep._schema.measurements import Ratio
from lockstep._schema.report import Case, Report, Result


def _cell(value: object) -> object:
    """Escapes text that starts like a formula, which a spreadsheet would take for one."""
    if not isinstance(value, str):
        return value
    return f"'{one_line(value)}" if value.lstrip().startswith(("=", "+", "-", "@")) else one_line(value)


_OF_RESULT = ("label", "engine", "version", "status", "agrees", "threads", "schedules", "device")
_OF_LATENCY = ("median", "mean", "std", "min", "max", "p90", "p99")
_OF_RATIO = {"ratio": "ratio", "ratio_low": "low", "ratio_high": "high", "speed": "verdict"}
_OF_ACCURACY = {"top1": "top1", "top5": "top5", "metric": "metric", "top1_agreement": "agreement"}
_OF_THROUGHPUT = {name: name for name in ("samples_per_s", "instances", "batch_size", "max_latency_ms")}
_OF_THROUGHPUT |= {"instance_threads": "threads", "request_p99_ms": "p99_ms"}
_OF_GENERATION = ("first_token_ms", "tokens_per_s", "bandwidth_share", "text")
_OF_COST = ("gflops", "compile_s", "compile_cached", "first_run_ms", "peak_rss_mb", "message")


def _gated_ratios(result: Result) -> dict[str, Ratio | None]:
    return {"baseline": result.vs_baseline, "memory": result.memory_ratio, "load": result.load_ratio}


def _row(case: Case, result: Result) -> Mapping[str, object]:
    """Returns a cell for every column, in the order of the columns."""
    row: dict[str, object] = {"case": case.name, "verdict": case.verdict}
    row |= {name: getattr(result, name) for name in _OF_RESULT}
    row["rel_rms"] = wording.worst_error(result)
    row |= {f"{name}_ms": getattr(result.latency_ms, name, None) for name in _OF_LATENCY}
    row |= {title: getattr(result.vs_reference, name, None) for title, name in _OF_RATIO.items()}
    row |= {name: getattr(result, name) for name in _OF_COST}
    row |= {title: getattr(result.accuracy, name, None) for title, name in _OF_ACCURACY.items()}
    row["across_hosts"] = result.vs_reference and result.vs_reference.across_hosts
    row |= {"roofline_share": result.roofline_share, "scenario": case.scenario}
    row |= {title: getattr(result.throughput, name, None) for title, name in _OF_THROUGHPUT.items()}
    row |= {name: getattr(result.generation, name, None) for name in _OF_GENERATION}
    row["upper_per_s"] = result.throughput and result.throughput.upper_per_s
    row["buckets"] = result.mix and " ".join(map(str, result.mix.buckets))
    row |= {"leak_mb_per_call": result.leak_mb_per_call, "baseline": result.baseline}
    row |= {f"{name}_ratio": getattr(found, "ratio", None) for name, found in _gated_ratios(result).items()}
    row["time_ms"] = times.shown_ms(case, result)
    return row


def _titles() -> list[str]:
    return [*_row(Case(name=""), Result(label="", backend="", status="ok"))]


def rows(report: Report) -> list[dict[str, object]]:
    """Returns a row for each backend of each case, and one for a case that has none. All have the same keys."""
    found: list[Mapping[str, object]] = []
    for case in report.cases:
        summary = {"case": case.name, "verdict": case.verdict, "scenario": case.scenario, "message": case.summary}
        found += [_row(case, result) for result in case.results] or [summary]
    return [dict.fromkeys(_titles()) | dict(row) for row in found]


def to_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _titles())
    writer.writeheader()
    writer.writerows({title: _cell(value) for title, value in row.items()} for row in rows(report))
    return text.getvalue()

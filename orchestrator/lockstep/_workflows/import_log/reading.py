"""Reads a board's timing log: a first run, blocks of text, and a Python literal as the summary."""

import math
import re
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lockstep._base.diagnostics import Caution, Note
from lockstep._base.errors import UsageError, choices
from lockstep._base.text_files import TextReader
from lockstep._render.sentences import add
from lockstep._schema.measurements import ImportedLog, Latency
from lockstep._schema.report import Result
from lockstep._workflows.import_log.summaries import find_summary

_UNITS = {
    1e3: "s sec secs second seconds",
    1.0: "ms msec msecs millis millisecond milliseconds",
    1e-3: "us µs μs usec usecs micros microsecond microseconds",
    1e-6: "ns nsec nanos nanosecond nanoseconds",
}
_MS_PER = {name: ms for ms, names in _UNITS.items() for name in names.split()}
_NUMBER = r"[0-9]*\.?[0-9]+(?:[eE][+-]?[0-9]+)?"
_FIRST_RUN = re.compile(
    r"^.*first\srun\stime\s*:[^\S\n]*([^\s]*[0-9][^\S\n]*[^\s,;]*|.*).*$", re.IGNORECASE | re.MULTILINE
)
_BLOCK_END = re.compile(r"^[^\S\n]*=+\s*\n\s*timer\send[^\S\n]*$", re.MULTILINE)
_LIKELY = {"latency", "avg", "average", "mean", "median"}
_NO_LATENCY = {"first", "fps", "qps", "throughput", "count", "iterations", "mb", "speed"}
# A key with any other word, such as avg_power, is not picked unasked.
_OF_TIME = {*_LIKELY, *_MS_PER, "time", "cost", "run", "infer", "inference", "total", "duration", "forward", "exec"}


def _milliseconds(text: str, where: str) -> float:
    found = re.fullmatch(rf"\s*({_NUMBER})\s*(\S*)\s*", text)
    if not found or found[2].lower() not in _MS_PER:
        raise UsageError(f"{where} is {text.strip()!r}, which is no time in ms, us, ns or s")
    return float(found[1]) * _MS_PER[found[2].lower()]


def _words(key: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower())


def names_one_figure(key: str, other: str) -> bool:
    """Says whether two keys of a summary differ in nothing but their spelling and their unit."""
    first, second = ([word for word in _words(one) if word not in _MS_PER] for one in (key, other))
    return first == second


def _leaves(value: Any, path: str = "", unit: str = "") -> Iterator[tuple[str, tuple[Any, str]]]:
    """Yields each figure by its key, with the unit that the nearest table around it states."""
    is_series = isinstance(value, list | tuple) and value and all(type(part) in (int, float) for part in value)
    if isinstance(value, Mapping | list | tuple) and not is_series:
        parts = [*(value.items() if isinstance(value, Mapping) else enumerate(value))]
        stated = [(_words(str(key)), str(part)) for key, part in parts]
        unit = next((text for words, text in stated if {*words} - _OF_TIME in ({"unit"}, {"units"})), unit)
        for key, part in parts:
            yield from _leaves(part, f"{path}.{key}" if path else str(key), unit)
    elif is_series or type(value) in (int, float) or (isinstance(value, str) and re.match(rf"\s*{_NUMBER}", value)):
        yield path, (value, unit)


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _as_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_as_json, value)]
    is_plain = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else repr(value)


def _key(figures: Mapping[str, Any], given: str | None, path: Path) -> str:
    rates = [key for key in figures if re.search(r"(/|per[_ ]?)(s|ms|sec|second)(?![a-z])", key.lower())]
    usable = [key for key in figures if not _NO_LATENCY.intersection(_words(key)) and key not in rates]
    if given is None:
        own = {key: {*_words(key.rpartition(".")[2])} for key in usable}
        likely = [key for key, words in own.items() if words & _LIKELY and words <= _OF_TIME]
        if len(likely) != 1:
            advice = choices("", likely or usable)
            raise UsageError(f"{path}: pass --latency-key to say which figure is the latency: {advice}")
        return likely[0]
    matches = [key for key in figures if key == given] or [key for key in figures if key.endswith(f".{given}")]
    if len(matches) != 1:
        advice = choices(given, matches or usable)
        raise UsageError(f"--latency-key {given} names no single figure of the summary: {advice}")
    if matches[0] not in usable:
        kind = "the first run's time, which is never latency" if "first" in _words(matches[0]) else "no time"
        raise UsageError(f"--latency-key {given} is {kind}")
    return matches[0]


def _latency(value: Any, stated: str, key: str, path: Path) -> tuple[Latency, str]:
    """Returns the latency, and where its unit was found."""
    named = next((word for word in _words(key)[::-1] if word in _MS_PER), None)
    unit, origin = str(named or stated or "ms"), "its name" if named else "the summary's unit" if stated else ""
    if isinstance(value, str) and not re.fullmatch(rf"\s*{_NUMBER}\s*", value):
        unit, origin = "", "its own unit"
    parts = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(part, float) and not 0 < part < math.inf for part in parts):
        raise UsageError(f"{path}: {key} is {value}, and a latency is a number above 0")
    times = [_milliseconds(f"{part} {unit}", f"{path}: {key}") for part in parts]
    if not all(0 < time < math.inf for time in times):
        raise UsageError(f"{path}: {key} is {value}, and a latency is above 0")
    figures = {"median": statistics.median(times), "mean": statistics.fmean(times), "std": statistics.pstdev(times)}
    return Latency(**figures, min=min(times), max=max(times)), origin


def read_board_log(path: Path, latency_key: str | None, label: str, encoding: str | None = None) -> Result:
    reader = TextReader(encoding)
    text = reader.read_console_log(path, "the log")
    first_runs = list(_FIRST_RUN.finditer(text))
    if len(first_runs) != 1:
        fault = "has several runs: keep one" if first_runs else "has no line `first run time: N ms`"
        raise UsageError(f"{path} {fault}")
    first_run_ms = _milliseconds(first_runs[0][1], f"{path}: the first run time")
    *blocks, tail = _BLOCK_END.split(text[: first_runs[0].start()] + text[first_runs[0].end() + 1 :])
    before, summary_text, summary = find_summary(tail, path)
    figures = dict(_leaves(summary))
    key = _key(figures, latency_key, path)
    latency, origin = _latency(*figures[key], key, path)
    if not origin and first_runs[0][1].split()[-1].lstrip("0123456789.").lower() != "ms":
        raise UsageError(f"{path}: the first run time is not in ms, so the unit of {key} is unknown")
    unit = f"in ms by {origin}" if origin else "taken to be in ms like the first run"
    notes = [*reader.notes, Note.LOG_LATENCY.of(label, key=key, unit=unit)]
    if not origin and first_run_ms and not first_run_ms / 1000 < latency.median < first_run_ms * 10:
        notes.append(Caution.ODD_UNIT.of(label, key=key, first_run_ms=first_run_ms))
    blocks = [block.strip("\n") for block in blocks] + ([before] if before.strip() else [])
    log = ImportedLog(latency_key=key, blocks=blocks, summary_text=summary_text, summary=_as_json(summary))
    result = Result(label=label, backend=label, status="ok", first_run_ms=first_run_ms, latency_ms=latency, log=log)
    add(result, *notes)
    return result

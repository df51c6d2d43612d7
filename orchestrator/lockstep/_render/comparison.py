"""Prints what `compare` has found."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table

from lockstep._base.errors import FINDING, OK
from lockstep._base.text import plain
from lockstep._render import ratios, remarks, terminal_tables, wording
from lockstep._render.terminal import indented
from lockstep._schema.comparison import Comparison, Entry
from lockstep._schema.differences import changes_text

_STYLES = {"regression": "bold red", "unclear": "yellow", "no regression": "green"}


def _speed(entry: Entry) -> str:
    if entry.speed and entry.control == entry.label:
        return f"control ({ratios.factor(entry.speed.ratio)} as long)"
    return ratios.speed(entry.speed)


def _table(entries: Sequence[Entry]) -> Table:
    columns = (Column(title, no_wrap=True) for title in ("status", "speed against the old", "outputs"))
    table = Table(Column("backend", overflow="fold"), *columns, box=None, header_style="dim", padding=(0, 0, 0, 2))
    for entry in entries:
        statuses = dict.fromkeys((entry.old_status or "none", entry.new_status or "none"))
        outputs = plain(entry.outputs or "", "bold red" if entry.outputs == "changed" else "")
        table.add_row(plain(entry.label or ""), " → ".join(statuses), _speed(entry), outputs)
    return table


def _costs(entries: Sequence[Entry]) -> list[list[str]]:
    columns = {
        "peak memory": [ratios.amount(entry.memory) for entry in entries],
        "load time": [ratios.amount(entry.load) for entry in entries],
    }
    return wording.table("against the old", [entry.label or "" for entry in entries], columns)


def _headline(comparison: Comparison) -> str:
    backends, gaps = [entry for entry in comparison.entries if entry.label], []
    if missing := sum((entry.old_status, entry.new_status) != ("ok", "ok") for entry in backends):
        gaps.append(f"{missing} of {len(backends)} backends")
    if cases := len(comparison.entries) - len(backends):
        gaps.append(f"{cases} of {len({entry.case for entry in comparison.entries})} cases")
    if comparison.verdict == "unclear" and not gaps:
        by_exit_code = {OK: "UNCLEAR, but no regression is shown", FINDING: "UNCLEAR, which fails --strict"}
        return by_exit_code.get(comparison.exit_code, "UNCLEAR")
    if not gaps or comparison.verdict == "regression":
        return comparison.verdict.upper()
    return f"{comparison.verdict.upper()} ({' and '.join(gaps)} did not run in one report or in both)"


def _remarks(entry: Entry) -> list[tuple[str, str]]:
    """Returns the lines that several cases may share, each with its style."""
    who = f"{entry.label}: " if entry.label else ""
    noted = (one for one in entry.diagnostics if one.severity == "note")
    notes = [f"output {one.output!r}: {one.text}" if one.output else one.text for one in noted]
    notes = [*notes, *([changes_text(entry.environment)] if entry.environment else [])]
    return [(who + line, "yellow") for line in entry.unclear] + [(who + line, "dim") for line in notes]


def show_comparison(comparison: Comparison, console: Console) -> None:
    groups = [(name, [*group]) for name, group in itertools.groupby(comparison.entries, lambda entry: entry.case)]
    cases_of = defaultdict(list)
    for entry in (entry for entry in comparison.entries if entry.label):
        for remark in dict.fromkeys(_remarks(entry)):
            cases_of[remark].append(entry.case)
    shared = {remark: names for remark, names in cases_of.items() if len(names) > 1}
    for name, entries in groups:
        console.print(plain(name, "bold"))
        if entries[0].label:
            console.print(_table(entries))
        if any(entry.memory or entry.load for entry in entries):
            console.print(terminal_tables.figures(_costs(entries), console.width))
        for entry in entries:
            who = f"{entry.label}: " if entry.label else ""
            own = [remark for remark in _remarks(entry) if remark not in shared]
            for line, style in [(who + line, "red") for line in entry.regressions] + own:
                console.print(indented(line, style))
        console.print()
    for (line, style), names in shared.items():
        console.print(plain(f"{line} ({remarks.where(names, [name for name, _ in groups])})", style))
    console.print(plain(_headline(comparison), _STYLES[comparison.verdict]))

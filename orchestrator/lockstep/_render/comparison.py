"""Prints what `compare` has found."""

import itertools
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table

from lockstep._base.text import plain
from lockstep._render import wording
from lockstep._render.terminal import indented
from lockstep._schema.comparison import Comparison, Entry
from lockstep._schema.differences import changes_text

_STYLES = {"regression": "bold red", "unclear": "yellow", "no regression": "green"}


def _speed(entry: Entry) -> str:
    if entry.speed and entry.control == entry.label:
        return f"{entry.speed.ratio:.2f}× control"
    return wording.speed(entry.speed)


def _table(entries: Sequence[Entry]) -> Table:
    columns = (Column(title, no_wrap=True) for title in ("status", "time ÷ old", "outputs"))
    table = Table(Column("backend", overflow="fold"), *columns, box=None, header_style="dim", padding=(0, 0, 0, 2))
    for entry in entries:
        statuses = dict.fromkeys((entry.old_status or "none", entry.new_status or "none"))
        outputs = plain(entry.outputs or "", "bold red" if entry.outputs == "changed" else "")
        table.add_row(plain(entry.label or ""), " → ".join(statuses), _speed(entry), outputs)
    return table


def _headline(comparison: Comparison) -> str:
    backends, gaps = [entry for entry in comparison.entries if entry.label], []
    if missing := sum((entry.old_status, entry.new_status) != ("ok", "ok") for entry in backends):
        gaps.append(f"{missing} of {len(backends)} backends")
    if cases := len(comparison.entries) - len(backends):
        gaps.append(f"{cases} of {len({entry.case for entry in comparison.entries})} cases")
    if not gaps or comparison.verdict == "regression":
        return comparison.verdict.upper()
    return f"{comparison.verdict.upper()} ({' and '.join(gaps)} did not run in one report or in both)"


def show_comparison(comparison: Comparison, console: Console) -> None:
    said = set()
    for name, group in itertools.groupby(comparison.entries, lambda entry: entry.case):
        entries = list(group)
        console.print(plain(name, "bold"))
        if entries[0].label:
            console.print(_table(entries))
        for entry in entries:
            who = f"{entry.label}: " if entry.label else ""
            lines = [(line, "red") for line in entry.regressions] + [(line, "yellow") for line in entry.unclear]
            lines += [(line, "dim") for line in entry.notes]
            # A suite would list the same packages in every case.
            if entry.environment and (changes := (who, changes_text(entry.environment))) not in said:
                said.add(changes)
                lines.append((changes[1], "dim"))
            for line, style in lines:
                console.print(indented(who + line, style))
        console.print()
    console.print(plain(_headline(comparison), _STYLES[comparison.verdict]))

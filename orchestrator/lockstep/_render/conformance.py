"""Renders conformance results as tables, for a terminal and in Markdown."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console
from rich.table import Column, Table

from lockstep._base.text import plain
from lockstep._render.markdown import markdown_table
from lockstep._schema.conformance import VERDICTS, Conformance, Verdict


@dataclass(frozen=True)
class _Grid:
    title: str
    header: list[str]
    rows: list[list[str]]


def _cell(counts: Counter[Verdict]) -> str:
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])


def _grids(found: Conformance) -> Iterator[_Grid]:
    labels = [backend.label for backend in found.backends if any(backend.totals.values())]
    rows = [[name, *(_cell(counts[label]) for label in labels)] for name, counts in found.by_operator().items()]
    yield _Grid("By operator", ["operator", *labels], rows)
    for label in labels:
        outcomes = [(case.name, case.results[label]) for case in found.cases if label in case.results]
        rows = [[name, o.verdict, o.message or ""] for name, o in outcomes if o.verdict in ("wrong", "crashed")]
        if rows:
            yield _Grid(f"Wrong or crashed on {label}", ["case", "verdict", "why"], rows)
    for old, new in found.pairs():
        changes = [change for change in found.changes if (change.old, change.new) == (old, new)]
        rows = [[c.case, c.before, c.after, "worse" if c.is_regression else "better"] for c in changes]
        if old in labels and new in labels:
            title = f"From {old} to {new}: {len(rows)} changed, {sum(c.is_regression for c in changes)} for the worse"
            yield _Grid(title, ["case", old, new, ""], sorted(rows, key=lambda row: row[-1] != "worse"))
    rows = [[b.label, b.version or "", *(str(b.totals[verdict]) for verdict in VERDICTS)] for b in found.backends]
    yield _Grid(f"{len(found.cases)} node tests of onnx {found.onnx_version}", ["backend", "version", *VERDICTS], rows)
    if rows := [[backend.label, backend.unavailable] for backend in found.backends if backend.unavailable]:
        yield _Grid("Unavailable", ["backend", "why"], rows)


def show(found: Conformance, console: Console) -> None:
    for grid in _grids(found):
        console.print(plain(grid.title, "bold"))
        columns = (Column(plain(title), overflow="fold") for title in grid.header)
        table = Table(*columns, box=None, header_style="dim", padding=(0, 0, 0, 2))
        for row in grid.rows:
            table.add_row(*map(plain, row))
        console.print(*([table] if grid.rows else []))
        console.print(end="\n" if grid.rows else "")


def to_markdown(found: Conformance) -> str:
    return "\n".join(line for grid in _grids(found) for line in markdown_table(grid.title, grid.header, grid.rows))

"""Prints the report as a table for 80 columns."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table

from lockstep._base.text import plain
from lockstep._render import stages, wording
from lockstep._render.headlines import headline
from lockstep._schema.report import Case, Compression, Report, Result

_STYLES = {
    "agree": "green", "agrees": "green", "reference": "dim", "mismatch": "bold red", "differs": "bold red",
}  # fmt: skip
_OPERATORS_SHOWN = 6
_LAYERS_SHOWN = 5
# A suite would say these in every case.
_SAID_ONCE = ("converted from ONNX", "too few samples for p99", "a CPU quota", "uses Lockstep's schedules")


class Terminal:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._said: set[str] = set()

    def show_case(self, case: Case) -> None:
        verdict = plain(case.verdict.upper(), _STYLES.get(case.verdict, "yellow"))
        detail = wording.setting(case)
        self._console.print(plain(case.name, "bold"), verdict, plain(f"({detail})" if detail else "", "dim"))
        if case.results:
            self._console.print(_table(case))
        if rows := wording.accuracy_table(case):
            self._console.print(_figures(rows))
        for result in case.results:
            if result.profile:
                self._console.print(_profile(result))
        for line in ([] if case.verdict == "agree" else [case.summary]) + wording.problems(case):
            self._line(line, "red" if case.verdict == "mismatch" or case.findings else "yellow")
        if case.locate_command:
            self._line("To find the nodes at fault:", "")
            self._console.print(plain(f"    {wording.shell_line(case.locate_command)}"), soft_wrap=True)
        for kind, lines, style in (("warning", case.warnings, "yellow"), ("note", wording.remarks(case), "dim")):
            for line in lines:
                if line not in self._said or not any(part in line for part in _SAID_ONCE):
                    self._line(f"{kind}: {line}", style)
                self._said.add(line)
        self._console.print()

    def show_compression(self, record: Compression) -> None:
        self._console.print(plain("Stages", "bold"))
        self._console.print(_figures(stages.table(record)))
        for line in record.notes:
            self._line(f"note: {line}", "dim")
        if record.sensitivity:
            self._console.print(plain("\nThe layers most sensitive to quantizing", "bold"))
            self._console.print(_figures(stages.sensitivity_table(record, _LAYERS_SHOWN)))
        self._console.print()

    def show_end(self, report: Report, where: str) -> None:
        if len(report.cases) > 1 and not report.compression:
            self._console.print(plain(headline(report), "bold"))
        self._console.print(plain(f"Report: {where}"), soft_wrap=True)

    def _line(self, text: str, style: str) -> None:
        self._console.print(indented(text, style))


def indented(text: str, style: str) -> Padding:
    return Padding(plain(text, style), (0, 0, 0, 2), expand=False)


def _figures(rows: list[list[str]]) -> Table:
    """Makes a table in which the first row is the header, and the first column names the rows."""
    columns = (Column(plain(title), justify="right", no_wrap=True) for title in rows[0][1:])
    table = Table(Column(rows[0][0], overflow="fold"), *columns, box=None, header_style="dim", padding=(0, 0, 0, 2))
    for row in rows[1:]:
        table.add_row(*map(plain, row))
    return table


def _table(case: Case) -> Table:
    numbers = ["median ms", *(["GFLOP/s"] if case.flops else [])]
    table = Table(
        Column("backend", overflow="fold", min_width=12),
        *(Column(title, justify="right", no_wrap=True) for title in numbers),
        Column("time ÷ first's", no_wrap=True, min_width=14),
        Column("rel_rms", justify="right", no_wrap=True),
        Column("outputs", no_wrap=True),
        box=None,
        header_style="dim",
        padding=(0, 0, 0, 2),
    )
    for result in case.results:
        check = wording.check(case, result)
        table.add_row(
            plain(wording.title(result)),
            wording.figure(result.latency_ms.median if result.latency_ms else None),
            *([wording.figure(result.gflops)] if case.flops else []),
            wording.speed(result.vs_reference),
            wording.shown_error(case, result),
            plain(check, _STYLES.get(check, "yellow")),
        )
    return table


def _profile(result: Result) -> Table:
    numbers = (Column(title, justify="right", no_wrap=True) for title in ("ms", "share"))
    heading = Column(plain(f"{result.label}, by operator"), overflow="fold", width=56)
    table = Table(heading, *numbers, box=None, header_style="dim", padding=(0, 0, 0, 2))
    for kind, ms, share in wording.time_by_kind(result)[:_OPERATORS_SHOWN]:
        table.add_row(plain(kind), wording.figure(ms), f"{share:.0%}")
    return table

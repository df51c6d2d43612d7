"""Prints the report as text that fits 80 columns."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.padding import Padding

from lockstep._base.text import plain
from lockstep._render import conclusion, costs, overview, remarks, scenarios, stages, terminal_tables, wording
from lockstep._render.headlines import headline
from lockstep._schema.compression import Compression
from lockstep._schema.report import Case, Report

_LAYERS_SHOWN = 5


class Terminal:
    def __init__(self, console: Console) -> None:
        self._console = console
        # This gives the case in which each failure was first described.
        self._failures: dict[str, str] = {}

    def show_case(self, case: Case, *, is_alone: bool = True) -> None:
        """Prints a case. One of several leaves its warnings and notes to `show_remarks`."""
        style = terminal_tables.style_of(wording.tone(case))
        verdict = plain(", ".join([case.verdict.upper(), *wording.qualifiers(case)]), style)
        detail = scenarios.setting(case)
        self._console.print(plain(case.name, "bold"), verdict, plain(f"({detail})" if detail else "", "dim"))
        if case.results:
            table, left_out = terminal_tables.of_case(case, self._console.width)
            self._console.print(table)
            self._figures(costs.table(case, left_out) if is_alone else [])
        for rows in (
            *scenarios.tables(case).values(),
            costs.against_table(case),
            wording.accuracy_table(case),
            wording.loss_table(case),
        ):
            self._figures(rows)
        for line in (*scenarios.texts(case), *conclusion.winner_by_size(case), *wording.lossiest_layers(case)):
            self._line(line, "")
        for result in case.results:
            if result.profile:
                self._console.print(terminal_tables.of_profile(result))
        if case.verdict != "agree":
            self._line(case.summary, style.removeprefix("bold "))
        self._show_problems(case)
        if is_alone:
            self._remarks(remarks.of_case(case))
        self._console.print()

    def show_remarks(self, cases: Sequence[Case]) -> None:
        """Prints each warning and note of several cases once."""
        if found := remarks.of_suite(cases):
            self._console.print(plain("Warnings and notes", "bold"))
            self._remarks(found)
            self._console.print()

    def show_compression(self, record: Compression, cases: Sequence[Case]) -> None:
        self._console.print(plain("Stages", "bold"))
        self._figures(stages.table(record, cases))
        for line in record.notes:
            self._line(f"note: {line}", "dim")
        if record.sensitivity:
            self._console.print(plain("\nThe layers most sensitive to quantizing", "bold"))
            self._figures(stages.sensitivity_table(record, _LAYERS_SHOWN))
        self._console.print()

    def show_end(self, report: Report, where: str) -> None:
        if len(report.cases) > 1:
            self.show_remarks(report.cases)
        if len(report.cases) > 1 and not report.compression:
            self._console.print(plain(headline(report), "bold"))
            for table in terminal_tables.of_suite(report, self._console.width):
                self._console.print(table)
            self._line(overview.CAPTION if self._console.is_terminal else overview.PLAIN_CAPTION, "dim")
        if sentence := conclusion.of_run(report):
            self._console.print(plain(sentence, "bold"))
        self._console.print(plain(f"Report: {where}"), soft_wrap=True)

    def _show_problems(self, case: Case) -> None:
        for result in (result for result in case.results if result.status != "ok"):
            line = wording.failure(result)
            if (first := self._failures.setdefault(line, case.name)) != case.name:
                line = f"{result.label}: {result.status}, as in {first}"
            self._line(line, terminal_tables.style_of(result.status))
        for line in wording.findings(case):
            self._line(line, "red")
        for line in wording.undecided(case):
            self._line(f"undecided: {line}", "yellow")
        for words, command in wording.follow_ups(case).items():
            self._line(words, "")
            self._console.print(plain(f"    {command}"), soft_wrap=True)

    def _remarks(self, found: Iterable[remarks.Remark]) -> None:
        for remark in found:
            self._line(f"{remark.kind}: {remark}", "yellow" if remark.kind == "warning" else "dim")

    def _figures(self, rows: list[list[str]]) -> None:
        if rows:
            self._console.print(terminal_tables.figures(rows, self._console.width))

    def _line(self, text: str, style: str) -> None:
        self._console.print(indented(text, style))


def indented(text: str, style: str) -> Padding:
    return Padding(plain(text, style), (0, 0, 0, 2), expand=False)

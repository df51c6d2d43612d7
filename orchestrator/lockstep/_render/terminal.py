"""Prints the report in 80 columns. Unless it is verbose, it leaves out what changes no decision."""

import io
from collections.abc import Callable, Sequence

from rich.console import Console
from rich.padding import Padding

from lockstep._base.text import plain
from lockstep._render import conclusion, costs, ranking, remarks, scenarios, stages, terminal_tables, wording
from lockstep._render.headlines import headline
from lockstep._schema.compression import Compression
from lockstep._schema.outcome import case_code
from lockstep._schema.report import Case, Report

_LAYERS_SHOWN = 5


class Terminal:
    def __init__(self, console: Console, *, verbose: bool = False) -> None:
        self._console = console
        self._is_verbose = verbose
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
            self._figures(costs.table(case, left_out) if self._is_verbose else [])
        for rows in self._further_tables(case):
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
            self.show_remarks([case])
        self._console.print()

    def show_in_suite(self, case: Case) -> None:
        """Prints a case of a suite, unless its row in the last table says all that there is to say."""
        has_problems = case_code(case) or any(result.status != "ok" for result in case.results)
        has_more = any(self._further_tables(case)) or any(result.profile for result in case.results)
        if self._is_verbose or has_problems or has_more:
            self.show_case(case, is_alone=False)

    def show_compression(self, record: Compression, cases: Sequence[Case]) -> None:
        self._console.print(plain("Stages", "bold"))
        self._figures(stages.table(record, cases))
        for line in record.notes:
            self._line(f"note: {line}", "dim")
        if record.sensitivity:
            self._console.print(plain("\nThe layers most sensitive to quantizing", "bold"))
            self._figures(stages.sensitivity_table(record, _LAYERS_SHOWN))
        self._console.print()

    def show_end(self, report: Report, where: str = "") -> None:
        if len(report.cases) > 1 and not report.compression:
            self._show_overview(report)
        if len(report.cases) > 1:
            self.show_remarks(report.cases)
            self._console.print()
        if sentence := conclusion.of_run(report):
            self._console.print(plain(sentence, "bold"))
        if where:
            self._console.print(plain(f"Report: {where}"), soft_wrap=True)

    def show_so_far(self, report: Report) -> None:
        """Prints the finished cases of a suite that has ended early, and draws no conclusion."""
        self._show_overview(report)
        self.show_remarks(report.cases)

    def _show_overview(self, report: Report) -> None:
        self._console.print(plain(headline(report), "bold"))
        for table in terminal_tables.of_suite(report, self._console.width):
            self._console.print(table)
        if any(map(ranking.fastest, report.cases)):
            self._line(f"{terminal_tables.FASTEST} clearly the fastest of the backends that agree", "dim")

    def _further_tables(self, case: Case) -> list[list[list[str]]]:
        own = scenarios.tables(case, verbose=self._is_verbose).values()
        return [*own, costs.against_table(case), wording.accuracy_table(case), wording.loss_table(case)]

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

    def show_remarks(self, cases: Sequence[Case]) -> None:
        """Prints each warning and note of these cases once."""
        for remark in remarks.of_cases(cases, verbose=self._is_verbose):
            self._line(f"{remark.kind}: {remark}", "yellow" if remark.kind == "warning" else "dim")

    def _figures(self, rows: list[list[str]]) -> None:
        if rows:
            self._console.print(terminal_tables.figures(rows, self._console.width))

    def _line(self, text: str, style: str) -> None:
        self._console.print(indented(text, style))


def indented(text: str, style: str) -> Padding:
    return Padding(plain(text, style), (0, 0, 0, 2), expand=False)


def captured(show: Callable[[Console], None]) -> str:
    """Returns what a function prints in 80 columns, without colours."""
    text = io.StringIO()
    show(Console(width=80, file=text, color_system=None, force_jupyter=False, highlight=False))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip()


def to_text(report: Report) -> str:
    """Returns what a command prints of a report by default."""

    def show(console: Console) -> None:
        terminal = Terminal(console)
        for case in report.cases:
            (terminal.show_case if len(report.cases) == 1 else terminal.show_in_suite)(case)
        terminal.show_end(report)

    return captured(show)

"""Prints what `layers` has found."""

from rich.table import Column, Table
from rich.text import Text

from lockstep._base.text import plain
from lockstep._cli.printing import Printer
from lockstep._output.reports import RunFolder
from lockstep._render import layers
from lockstep._render.terminal import indented
from lockstep._schema.outcome import case_code
from lockstep._schema.report import Report


def _table(report: Report) -> Table:
    numbers = (
        Column(title, justify="right", no_wrap=True) for title in ("count", "A ms", "B ms", "difference", "share")
    )
    titles = Column("", justify="right", no_wrap=True), Column("layer", overflow="fold"), *numbers
    table = Table(*titles, box=None, header_style="dim", padding=(0, 0, 0, 2))
    for row, case in layers.with_cases(report):
        lines = [plain(f"{layers.operators(row)} {row.nodes[0]}"), plain(row.shapes, "dim")]
        lines += [plain("the outputs differ", "bold red")] if case.verdict == "mismatch" else []
        figures = str(row.count), layers.time_of(case, 0), layers.time_of(case, 1), layers.difference(row)
        table.add_row(str(row.number), Text("\n").join(filter(None, lines)), *figures, layers.share(row))
    return table


def show_layers(folder: RunFolder, *, as_json: bool) -> int:
    printer, report = Printer(as_json=as_json), folder.report
    assert report.layers
    whole, console = layers.whole_case(report), printer.console
    # A layer that has nothing to say but its times is only a row of the table.
    for case in report.cases:
        if case is whole or not whole or case.verdict != "agree" or case_code(case):
            printer.terminal.show_case(case)
    if whole and layers.with_cases(report):
        console.print(_table(report))
        console.print(indented(layers.caption(report.layers), "dim"))
    for note in report.layers.notes:
        console.print(indented(f"note: {note}", "dim"))
    if sentence := layers.explanation(report):
        console.print(plain(f"\n{sentence}", "bold"))
        number = report.layers.rows[0].number
        console.print(plain(f"To save a layer as a reproducer, add a flag such as --save {number}."))
    for part in folder.parts:
        printer.path("Reproducer", folder.path / part)
    printer.path("Report", folder.path / "report.json", ", with report.html beside it")
    printer.json(report)
    return report.exit_code or 0

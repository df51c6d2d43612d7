"""Writes the page of a folder's history, and prints its steps."""

from pathlib import Path

from lockstep._base.text import plain
from lockstep._cli.printing import Printer
from lockstep._output.folders import check_named_file, replacing_file
from lockstep._output.recognising import has_signature
from lockstep._render import history as words
from lockstep._render.html import history_page
from lockstep._render.terminal import indented
from lockstep._schema.verdicts import judge
from lockstep._workflows.history.workflow import read_history

_PAGE = "history.html"
_STEPS_SHOWN = 20


def show_history(folder: Path, out: Path | None, *, as_json: bool) -> int:
    page = out if out and out.suffix and not out.is_dir() else (out or folder) / _PAGE
    check_named_file(page, lambda path: has_signature(path, _PAGE), "history")
    found, printer = read_history(folder), Printer(as_json=as_json)
    with replacing_file(page) as partial:
        partial.write_bytes(history_page(found).encode())
    console, steps = printer.console, words.steps_in_order(found)
    console.print(plain(words.headline(found), "bold"))
    for series, step in steps[:_STEPS_SHOWN]:
        console.print(plain(f"{series.case}, {series.label}: {words.what_happened(series, step)}"))
        path = found.reports[step.report].path
        console.print(indented(f"first seen in {path}, {words.date(found, step.report)}", "dim"))
        console.print(indented(f"changed: {words.what_changed(series, step)}", "dim"))
    if len(steps) > _STEPS_SHOWN:
        console.print(f"The page has the {len(steps) - _STEPS_SHOWN} earlier steps too.")
    for note in found.notes:
        console.print(plain(f"warning: {note}", "yellow"))
    printer.path("Page", page)
    printer.json(found)
    return judge(found.diagnostics).exit_code

"""Prints a command's result, as text or as JSON."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel
from rich.console import Console

from lockstep._base.progress import Progress
from lockstep._base.text import plain
from lockstep._output.reports import RunFolder, reporting
from lockstep._render.terminal import Terminal
from lockstep._schema.files import report_json
from lockstep._schema.report import Case
from lockstep._workflows.run import Plan, run_plan


class Printer:
    def __init__(self, *, as_json: bool) -> None:
        self._as_json, self.console = as_json, Console(highlight=False, quiet=as_json)
        self.terminal = Terminal(self.console)

    def path(self, title: str, path: Path, remark: str = "") -> None:
        self.console.print(plain(f"{title}: {path}{remark}"), soft_wrap=True)

    def json(self, result: BaseModel) -> None:
        if self._as_json:
            sys.stdout.write(report_json(result))

    def end(self, folder: RunFolder, beside: str = "report.html") -> int:
        """Prints the end of a report, and returns its exit code."""
        self.terminal.show_end(folder.report, f"{folder.path / 'report.json'}, with {beside} beside it")
        return folder.report.exit_code or 0


def run_and_print(plan: Plan, *, as_json: bool, show_too: Callable[[Case, Console], None] = lambda *_: None) -> int:
    printer, shown, is_alone = Printer(as_json=as_json), list[Case](), len(plan.specs) == 1

    def show(case: Case) -> None:
        show_too(case, printer.console)
        printer.terminal.show_case(case, is_alone=is_alone)
        shown.append(case)

    try:
        with reporting(plan.settings.out, is_resumed=plan.is_resumed, is_checked_later=True) as folder:
            # The JSON is printed first, so that a full disk does not cost it.
            printer.json(run_plan(plan, folder, plan.pool.progress if plan.pool else Progress(), show))
    except BaseException:
        if not is_alone:  # A suite that ends early still gives the warnings of the cases that it has printed.
            with contextlib.suppress(OSError):
                printer.terminal.show_remarks(shown)
        raise
    return printer.end(folder)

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
    def __init__(self, *, as_json: bool, verbose: bool = False) -> None:
        self._as_json = as_json
        self.console = Console(highlight=False, quiet=as_json)
        self.terminal = Terminal(self.console, verbose=verbose)

    def path(self, title: str, path: Path, remark: str = "") -> None:
        self.console.print(plain(f"{title}: {path}{remark}"), soft_wrap=True)

    def json(self, result: BaseModel) -> None:
        if self._as_json:
            sys.stdout.write(report_json(result))

    def end(self, folder: RunFolder, beside: str = "report.html") -> int:
        """Prints the end of a report, and returns its exit code."""
        self.terminal.show_end(folder.report, f"{folder.path / 'report.json'}, with {beside} beside it")
        return folder.report.exit_code or 0


def run_and_print(
    plan: Plan, *, as_json: bool, verbose: bool, show_too: Callable[[Case, Console], None] = lambda *_: None
) -> int:
    printer = Printer(as_json=as_json, verbose=verbose)
    shown: list[Case] = []
    is_alone = len(plan.specs) == 1

    def show(case: Case) -> None:
        show_too(case, printer.console)
        if is_alone:
            printer.terminal.show_case(case)
        else:
            printer.terminal.show_in_suite(case)
        shown.append(case)

    try:
        with reporting(plan.settings.out, is_resumed=plan.is_resumed, is_checked_later=True) as folder:
            # The JSON is printed first, so that a full disk does not cost it.
            printer.json(run_plan(plan, folder, plan.pool.progress if plan.pool else Progress(), show))
    except BaseException:
        if shown and not is_alone:  # A suite that ends early still shows the cases that it has finished.
            with contextlib.suppress(OSError):
                printer.terminal.show_so_far(folder.report.model_copy(update={"cases": shown}))
        raise
    return printer.end(folder)

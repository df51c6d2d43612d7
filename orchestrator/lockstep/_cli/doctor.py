"""Prints what `doctor` has found."""

from rich.console import Console
from rich.table import Column, Table

from lockstep._base.errors import FINDING, OK
from lockstep._base.text import plain
from lockstep._workflows.doctor import check_machine


def show_findings() -> int:
    findings = list(check_machine())
    table = Table(Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"), box=None, show_header=False)
    for level, subject, text in findings:
        table.add_row(plain(level, {"ok": "green", "note": "yellow", "fail": "red"}[level]), subject, plain(text))
    Console(highlight=False).print(table)
    return FINDING if any(level == "fail" for level, _, _ in findings) else OK

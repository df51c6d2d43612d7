"""Prints what `locate` has found."""

from rich.console import Console

from lockstep._base.text import plain
from lockstep._render import wording
from lockstep._render.terminal import indented
from lockstep._schema.location import Location
from lockstep._schema.report import Case


def show_location(found: Location, whole: Case, console: Console) -> None:
    console.print(plain(found.summary, "bold"))
    for line in found.evidence or wording.problems(whole):
        console.print(indented(line, "red"))
    for line in wording.location_remarks(found):
        console.print(indented(line, ""))

"""Defines the format of bisect.json."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import BaseModel

from lockstep._base.diagnostics import Diagnostic, Severity, Undecided
from lockstep._schema.diagnosed import Diagnosed
from lockstep._schema.differences import Changes
from lockstep._schema.measurements import Ratio

Subject = Literal["outputs", "speed", "memory", "load"]


class Step(BaseModel):
    """Records one comparison of two releases or commits."""

    old: str
    new: str
    stock: bool = False
    # `skipped` means that one of the two gave nothing to judge.
    verdict: Literal["changed", "unchanged", "unclear", "skipped"]
    reason: str
    speed: Ratio | None = None
    # This is the new memory or load time ÷ the old.
    cost: Ratio | None = None

    @property
    def ratio(self) -> Ratio | None:
        return self.speed or self.cost


class Bisection(Diagnosed):
    sentence_lists: ClassVar[Mapping[Severity, str]] = {"warning": "warnings"}

    format: int = 1
    engine: str
    on: Subject
    # In a search through a repository, these are abbreviated commits.
    releases: list[str]
    # This gives the first line of each commit's message.
    commits: dict[str, str] = {}
    first_changed: str | None = None
    last_unchanged: str | None = None
    # These are the releases that were stepped over, each with the reason.
    skipped: dict[str, str] = {}
    # These differ between the last unchanged release and the first changed one. The engine itself is left out.
    changed_packages: Changes = {}
    # This is None where the stock configuration was not run, or gave no answer.
    stock_changes: bool | None = None
    summary: str = "the run ended before the search had"
    # This says whether the ends could not be told apart, and could not be called the same either.
    is_unclear: bool = False
    # This is the command that finds the layers behind a slowdown.
    layers_command: list[str] = []
    warnings: list[str] = []
    exit_code: int | None = None
    steps: list[Step] = []

    @property
    def unit(self) -> str:
        return "commit" if self.commits else "release"

    def _list_for(self, diagnostic: Diagnostic) -> str | None:
        is_about_the_blame = diagnostic.kind in (Undecided.RELEASE_UNCLEAR, Undecided.MAY_BE_EARLIER)
        return "warnings" if is_about_the_blame else super()._list_for(diagnostic)

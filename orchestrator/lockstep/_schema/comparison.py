"""Defines the format of what `compare --json` prints."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import BaseModel

from lockstep._base.diagnostics import Severity
from lockstep._schema.diagnosed import Diagnosed
from lockstep._schema.differences import Changes
from lockstep._schema.measurements import Ratio


class Entry(Diagnosed):
    """Holds the comparison of one backend in one case."""

    sentence_lists: ClassVar[Mapping[Severity, str]] = {
        "finding": "regressions",
        "warning": "unclear",
        "undecided": "unclear",
        "note": "notes",
    }

    case: str
    label: str | None = None
    old_status: str | None = None
    new_status: str | None = None
    outputs: Literal["identical", "agree", "changed", "mended", "unclear"] | None = None
    speed: Ratio | None = None
    # These are the new peak memory and load time ÷ the old.
    memory: Ratio | None = None
    load: Ratio | None = None
    # This is the label of the backend that the machine's drift was taken from. The control names itself.
    control: str | None = None
    environment: Changes = {}
    regressions: list[str] = []
    unclear: list[str] = []
    notes: list[str] = []


class Comparison(BaseModel):
    format: int = 1
    verdict: Literal["regression", "unclear", "no regression"]
    exit_code: int
    entries: list[Entry]

"""Defines what `history --json` prints."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import BaseModel

from lockstep._base.diagnostics import Severity
from lockstep._schema.diagnosed import Diagnosed
from lockstep._schema.differences import Changes


class Entry(BaseModel):
    """Names one report."""

    # This starts from the folder that was read.
    path: str
    created: str


class Step(BaseModel):
    """Records a lasting change in speed, memory or load time, or a change of the outputs or the status."""

    kind: Literal["speed", "memory", "load", "outputs", "status"]
    # This is the index of the first report that shows it.
    report: int
    # For a lasting change, this is the level after the step ÷ the level before it.
    factor: float | None = None
    text: str
    # These differ from the report before, for the backend and for the first backend of its case.
    changes: Changes = {}
    reference_changes: Changes = {}


class Series(BaseModel):
    """Follows one backend of one case."""

    case: str
    label: str
    # Memory is in MB, and load time in seconds.
    figure: Literal["speed", "memory", "load"] = "speed"
    # Speeds are ratios to this backend. Without one, they are milliseconds.
    reference: str | None = None
    # These are indices of reports, and there is a value for each.
    reports: list[int] = []
    values: list[float] = []
    steps: list[Step] = []


class History(Diagnosed):
    sentence_lists: ClassVar[Mapping[Severity, str]] = {"warning": "notes"}

    format: int = 1
    # The oldest comes first.
    reports: list[Entry] = []
    series: list[Series] = []
    # These follow the peak memory and the load time.
    cost_series: list[Series] = []
    notes: list[str] = []

    @property
    def all_series(self) -> list[Series]:
        return [*self.series, *self.cost_series]

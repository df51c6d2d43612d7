"""Reads and writes the lines of a records file."""

import json
from dataclasses import asdict, dataclass, fields

from lockstep_services.engine_api.adapter import Job
from lockstep_services.engines.tvm_lockstep.tiling import Tile

_FORMAT = 1


@dataclass(frozen=True)
class Record:
    """Holds the result of one trial."""

    task: str
    # This names the target and the thread count that the trial was timed with.
    machine: str
    # These are the batch, rows, columns and depth, by which similar tasks are found.
    sizes: list[int]
    tile: Tile
    ms: float | None = None
    # This is the trial's time divided by that of the rules' own tile. The two are timed in turns.
    relative: float | None = None
    error: str | None = None

    @property
    def kind(self) -> str:
        return self.task.partition(" ")[0]

    def line(self) -> str:
        return json.dumps({"format": _FORMAT, **asdict(self)})

    @classmethod
    def parse(cls, line: str) -> "Record":
        table = json.loads(line)
        tile = Tile(**{field.name: table["tile"][field.name] for field in fields(Tile) if field.name in table["tile"]})
        outcome = (table.get(name) for name in ("ms", "relative", "error"))
        return cls(table["task"], table["machine"], table["sizes"], tile, *outcome)


def own_records(job: Job) -> list[Record]:
    """Leaves out AutoTVM's lines, which a file may hold too."""
    return [Record.parse(line) for line in job.records if "format" in json.loads(line)]

"""Keeps the comparisons as JSON lines."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

DEFAULT = "default"


@dataclass(frozen=True)
class Result:
    """Describes one backend's comparison with the reference."""

    part: str
    model: str
    precision: str
    # This is the kind of bug, or else the engine.
    kind: str
    # This says for each judge whether it found a mismatch. It is empty if there was no comparison.
    mismatches: dict[str, bool] = field(default_factory=dict)
    # This says why there was no comparison.
    failure: str = ""
    is_identical: bool = False
    # Lockstep found no mismatch, and exits with 3.
    is_undecided: bool = False
    rel_rms: float | None = None
    differences: list[str] = field(default_factory=list)
    command: str = ""
    bug: str = ""
    # Lockstep named this node. It is the planted one, or one that engines fuse with that.
    node: str = ""
    names_the_node: bool = False
    # This share of the layers was checked. The worst one's error is given against its limit, and in ulps.
    checked_share: float = 0
    excess: float = 0
    ulps: float = 0

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.model, self.kind, self.bug)))


def append(path: Path, results: Iterable[Result]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(asdict(result)) + "\n" for result in results)


def read(path: Path) -> list[Result]:
    """Returns the latest result of each comparison."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    results = (Result(**json.loads(line)) for line in lines)
    return list({(result.part, result.title): result for result in results}.values())

"""Defines `fuzz.json` and `known.json`, format 1 of each."""

from collections import Counter
from typing import Annotated, Literal

from pydantic import Field

from lockstep._schema.diagnosed import Diagnosed
from lockstep._schema.record import Record

FORMAT = 1
FaultKind = Literal["wrong", "crash", "hang", "refusal"]
Owner = Literal["engine", "lockstep", "unknown"]


class Cause(Record):
    """Identifies a fault across graphs and runs."""

    # This is the label of the backend at fault, or both labels if it is open which is.
    backends: list[str]
    kind: FaultKind
    # This is `shape`, `type` or `values` for a wrong result, and the gist of the message for a refusal.
    symptom: str = ""
    # This is empty if the fault shows with any operator.
    operators: list[str]
    conditions: list[str] = []
    # This is false for a fault that the first backend has, whether alone or not.
    is_regression: bool = False

    def covers(self, other: "Cause") -> bool:
        """Says whether the other is this fault too, met under more conditions."""
        return (
            (self.backends, self.kind, self.symptom) == (other.backends, other.kind, other.symptom)
            and Counter(self.operators) <= Counter(other.operators)
            and set(self.conditions) <= set(other.conditions)
            and self.is_regression >= other.is_regression
        )


class KnownFindings(Record):
    format: int = FORMAT
    known: list[Cause]


class Origin(Record):
    """Says which release brought a fault."""

    first_bad: str
    # This is None if the oldest release that was tried has the fault too.
    last_good: str | None


class FuzzFinding(Record):
    # This names its folder too.
    id: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]
    # The reproducer shows the first of them.
    causes: list[Cause]
    message: str
    # This backend runs the reproducer, and is right unless both are among the cause's backends.
    witness: str | None
    owner: Owner
    # This says what the owner is inferred from.
    evidence: str
    # This is the reproducer in ONNX's text syntax, and its number of nodes.
    model: str
    nodes: int
    # These are the number of the graph that it was reduced from, and how many graphs showed it.
    graph: int
    graphs: int = 1
    origin: Origin | None = None

    @property
    def cause(self) -> Cause:
        return self.causes[0]


class KnownCause(Record):
    cause: Cause
    graphs: int = 0


class Unrepeated(Record):
    """Records a fault that did not show again in a new process."""

    backend: str
    kind: FaultKind
    graph: int
    message: str

    @property
    def cause(self) -> Cause:
        """Such a fault cannot be reduced, so all of one kind count as one."""
        return Cause(backends=[self.backend], kind=self.kind, symptom="not in a new process", operators=[])


class FuzzedBackend(Record):
    label: str
    backend: str
    engine: str | None = None
    version: str | None = None
    packages: dict[str, str] = {}
    # This counts the graphs that it ran, and another backend too.
    compared: int = 0


class Coverage(Record):
    """Counts the graphs that had an operator, and those in which two backends' results of it were compared."""

    generated: int = 0
    compared: int = 0


class Fuzzing(Diagnosed, Record):
    format: int = FORMAT
    seed: int
    lockstep_version: str
    onnx_version: str
    created: str
    command: list[str]
    cpu: str
    # This is a hash of all that decides which graphs are drawn, and on what they run. --resume needs the same one.
    key: str
    regressions_only: bool = False
    exit_code: int | None = None
    notes: list[str] = []
    backends: list[FuzzedBackend]
    seconds: float = 0
    # Every graph below this number is done, except those that are pending.
    next_graph: int = 0
    pending: list[int] = []
    # This counts the graphs in which two backends were compared.
    compared: int = 0
    # These are keyed by operator, by opset and by type.
    operators: dict[str, Coverage] = {}
    opsets: dict[int, int] = {}
    dtypes: dict[str, int] = {}
    findings: list[FuzzFinding] = []
    known: list[KnownCause] = []
    unrepeated: list[Unrepeated] = []

    @property
    def graphs(self) -> int:
        return self.next_graph - len(self.pending)

    @property
    def failing(self) -> list[FuzzFinding]:
        """Returns the findings that fail the run."""
        return [one for one in self.findings if one.cause.is_regression or not self.regressions_only]

    @property
    def causes(self) -> list[Cause]:
        return [*(one.cause for one in self.known), *(cause for one in self.findings for cause in one.causes)]

"""Defines what `locate` adds to a report."""

from typing import Literal

from lockstep._schema.diagnosed import Diagnosed
from lockstep._schema.record import Record

Cause = Literal["operator", "fusion", "group", "rounding", "ties", "overflow", "failure", "export"]


class Node(Record):
    # This is its position in the model's list of nodes, from 0.
    index: int
    name: str
    op_type: str
    outputs: list[str]


class ErrorPoint(Record):
    # This is None where there is no such figure, as for another shape.
    rel_rms: float | None = None
    differs: bool = False


class NodeErrors(Record):
    index: int
    name: str
    op_type: str
    # `carried` includes the error of all nodes before it, `own` is measured on the reference's inputs, and `fused` has
    # fusion left on up to there.
    carried: ErrorPoint | None = None
    own: ErrorPoint | None = None
    fused: ErrorPoint | None = None


class Location(Diagnosed, Record):
    """Holds the content of `locate.json`, which has a format of its own."""

    format: int = 1
    backends: list[str]
    nodes: list[Node] = []
    # This is None where nothing was found.
    cause: Cause | None = None
    summary: str = "the run ended before the search had"
    # This is what the reduced model gave.
    evidence: list[str] = []
    # This says whether the reduced model, run again from its files, shows it too.
    confirmed: bool | None = None
    # This says, for each label, whether ONNX's reference evaluator agrees with that backend on the reduced model.
    third_opinion: dict[str, bool] = {}
    # These are further nodes that differ on their own.
    other_nodes: list[Node] = []
    notes: list[str] = []
    compiles: int = 0
    tolerance: float | None = None
    errors: list[NodeErrors] = []

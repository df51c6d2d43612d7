"""Defines what `locate` adds to a report."""

from typing import Literal

from pydantic import Field

from lockstep._schema.diagnosed import Diagnosed
from lockstep._schema.record import Record

Cause = Literal["operator", "fusion", "group", "rounding", "ties", "overflow", "failure", "export"]


class Node(Record):
    index: int = Field(description="Its position in the model's list of nodes, from 0.")
    name: str
    op_type: str
    outputs: list[str] = Field(description="The names of its outputs.")


class ErrorPoint(Record):
    rel_rms: float | None = Field(
        default=None, description="It is null where there is no such figure, as for another shape."
    )
    differs: bool = Field(default=False, description="Whether the error counts as a difference.")


class NodeErrors(Record):
    index: int = Field(description="Its position in the model's list of nodes, from 0.")
    name: str
    op_type: str
    carried: ErrorPoint | None = Field(default=None, description="Its error together with that of all nodes before it.")
    own: ErrorPoint | None = Field(default=None, description="Its error on the reference's inputs.")
    fused: ErrorPoint | None = Field(default=None, description="The error up to this node, with fusion left on.")


class Location(Diagnosed, Record):
    """Holds the content of `locate.json`, which has a format of its own."""

    format: int = Field(default=1, description="The version of this format.")
    backends: list[str] = Field(description="The two labels.")
    nodes: list[Node] = Field(default=[], description="The nodes that were found.")
    cause: Cause | None = Field(default=None, description="It is null where nothing was found.")
    summary: str = Field(default="the run ended before the search had", description="The finding in words.")
    evidence: list[str] = Field(default=[], description="What the reduced model gave.")
    confirmed: bool | None = Field(
        default=None,
        description="Whether the reduced model showed the same fault when it was run again from its files.",
    )
    third_opinion: dict[str, bool] = Field(
        default={},
        description="For each label, whether ONNX's reference evaluator agrees with that backend on the reduced model.",
    )
    other_nodes: list[Node] = Field(default=[], description="Further nodes that differ on their own.")
    notes: list[str] = Field(default=[], description="Remarks on the search.")
    compiles: int = Field(default=0, description="How many compilations the search took.")
    tolerance: float | None = Field(default=None, description="The tolerance that the report's plot shows.")
    errors: list[NodeErrors] = Field(default=[], description="Each node's errors, for the report's plot.")

"""Defines what `layers` adds to a report."""

from pydantic import Field

from lockstep._schema.diagnosed import Diagnosed
from lockstep._schema.record import Record


class Layer(Record):
    """Describes one distinct layer of a model, and what it adds to the difference between two backends."""

    number: int = Field(description="Its place among the distinct layers in the model's order, from 1.")
    case: str = Field(description="The name of the case that timed it.")
    op_types: list[str] = Field(description="Its operators.")
    shapes: str = Field(description="The shapes of its first input and of its largest weight, in words.")
    nodes: list[str] = Field(description="The main node of each place where it occurs. The first place was timed.")
    count: int = Field(description="The number of those places.")
    difference_ms: float | None = Field(
        default=None, description="The second backend's time less the first's, over all of its places."
    )
    low_ms: float | None = Field(default=None, description="The lower end of that difference's interval.")
    high_ms: float | None = Field(default=None, description="The upper end of that interval.")
    share: float | None = Field(
        default=None, description="Its part of all layers' differences, which are added up without their signs."
    )


class Layers(Diagnosed, Record):
    """Holds what `layers` has found."""

    backends: list[str] = Field(description="The two labels.")
    rows: list[Layer] = Field(default=[], description="The distinct layers, with the largest share first.")
    whole_ms: float | None = Field(
        default=None, description="The second backend's time less the first's, for the whole model."
    )
    layers_ms: float | None = Field(default=None, description="The same difference for all layers together.")
    explained: float | None = Field(
        default=None,
        description="layers_ms ÷ whole_ms. It is null unless one backend is clearly faster on the whole model.",
    )
    notes: list[str] = Field(default=[], description="Remarks on the run.")

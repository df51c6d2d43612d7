"""Defines what `layers` adds to a report."""

from lockstep._schema.diagnosed import Diagnosed
from lockstep._schema.record import Record


class Layer(Record):
    """Describes one distinct layer of a model, and what it adds to the difference between two backends."""

    # This counts the distinct layers in the model's order, from 1.
    number: int
    # This is the name of the case that timed it.
    case: str
    op_types: list[str]
    # This gives the shapes of its first input and of its largest weight, in words.
    shapes: str
    # These name the main node of each place where it occurs. The first place was timed.
    nodes: list[str]
    count: int
    # This is the second backend's time less the first's, over all of its places. The other two end its interval.
    difference_ms: float | None = None
    low_ms: float | None = None
    high_ms: float | None = None
    # This is its part of all layers' differences, which are added up without their signs.
    share: float | None = None


class Layers(Diagnosed, Record):
    """Holds what `layers` has found."""

    backends: list[str]
    # The largest share comes first.
    rows: list[Layer] = []
    # These are the second backend's time less the first's, for the whole model and for all layers together.
    whole_ms: float | None = None
    layers_ms: float | None = None
    # This is layers_ms ÷ whole_ms. It is None unless one backend is clearly faster on the whole model.
    explained: float | None = None
    notes: list[str] = []

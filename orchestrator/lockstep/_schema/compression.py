"""Defines what `compress` adds to a report."""

from typing import Any, Literal

from lockstep._schema.diagnosed import Diagnosed
from lockstep._schema.measurements import Ratio
from lockstep._schema.outputs import Accuracy
from lockstep._schema.record import Record


class Stage(Record):
    name: str
    # This is the label of the backend that it was compiled for.
    backend: str | None = None
    accuracy: Accuracy | None = None
    # This is measured against the baseline, over all samples, for the output that is the farthest off.
    rel_rms: float | None = None
    # These are the outputs that have NaN or infinity where the baseline's have numbers.
    not_finite: list[str] = []
    # This is counted for one sample.
    macs: int | None = None
    # This is the size of the ONNX file.
    size_bytes: int | None = None
    # This is the baseline's time ÷ its own. The verdict is on the baseline.
    speed_up: Ratio | None = None


class LayerSensitivity(Record):
    name: str
    kind: Literal["conv", "dense", "attention"]
    # This counts among the layers of its kind.
    index: int
    # This is the error of the model's outputs when this layer alone is quantized.
    rel_rms: float | None = None
    # The larger the model is, the fewer calibration samples are used.
    samples: int = 0
    quantized: bool


class ChannelGroup(Record):
    name: str
    before: int
    after: int


class Compression(Diagnosed, Record):
    config: dict[str, Any] = {}
    # This is the name of the user's function that stands in for top-1.
    metric: str | None = None
    stages: list[Stage] = []
    sensitivity: list[LayerSensitivity] = []
    channels: list[ChannelGroup] = []
    notes: list[str] = []
    export: str | None = None

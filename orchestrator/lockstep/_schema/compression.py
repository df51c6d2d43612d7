"""Defines what `compress` adds to a report."""

from typing import Any, Literal

from pydantic import Field

from lockstep._schema.diagnosed import Diagnosed
from lockstep._schema.measurements import Ratio
from lockstep._schema.outputs import Accuracy
from lockstep._schema.record import Record


class Stage(Record):
    name: str
    backend: str | None = Field(default=None, description="The label of the backend that it was compiled for.")
    accuracy: Accuracy | None = Field(default=None, description="Its scores on the user's data.")
    rel_rms: float | None = Field(
        default=None,
        description="The error against the baseline over all samples, for the output that is the farthest off.",
    )
    not_finite: list[str] = Field(
        default=[], description="The outputs that have NaN or infinity where the baseline's have numbers."
    )
    macs: int | None = Field(default=None, description="The multiply-accumulate operations for one sample.")
    size_bytes: int | None = Field(default=None, description="The size of the ONNX file.")
    speed_up: Ratio | None = Field(
        default=None,
        description="For a compiled stage, the baseline's time ÷ its own. The verdict describes the baseline, so "
        "`slower` means that the compressed model is the faster one.",
    )


class LayerSensitivity(Record):
    name: str
    kind: Literal["conv", "dense", "attention"] = Field(description="The kind of layer.")
    index: int = Field(description="Its position among the layers of its kind.")
    rel_rms: float | None = Field(
        default=None, description="The error of the model's outputs when this layer alone is quantized."
    )
    samples: int = Field(default=0, description="The calibration samples that were used. A larger model gets fewer.")
    quantized: bool = Field(description="Whether the layer ended up quantized.")


class ChannelGroup(Record):
    name: str
    before: int = Field(description="Its width before pruning.")
    after: int = Field(description="Its width after pruning.")


class Compression(Diagnosed, Record):
    config: dict[str, Any] = Field(default={}, description="The tools' settings.")
    metric: str | None = Field(default=None, description="The name of the user's function that stands in for top-1.")
    stages: list[Stage] = Field(default=[], description="The model after each step.")
    sensitivity: list[LayerSensitivity] = Field(default=[], description="How much quantizing each layer costs.")
    channels: list[ChannelGroup] = Field(default=[], description="The pruned widths.")
    notes: list[str] = Field(default=[], description="Remarks on the run.")
    export: str | None = Field(default=None, description="The export's path.")

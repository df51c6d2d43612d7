"""Finds the scores behind a softmax that has saturated, since its output then shows only which one is the largest."""

from dataclasses import dataclass

import numpy as np

from lockstep._check.ties import source_of
from lockstep._onnx.graph import attribute
from lockstep._onnx.model import Model
from lockstep_proto._tensors import Array

# A row is saturated if all but its largest value add up to less than this.
_REST = 1e-3


@dataclass(frozen=True)
class Softmax:
    scores: str
    axis: int


def softmax_behind(model: Model, output: str) -> Softmax | None:
    node, _ = source_of(model, output)
    return Softmax(node.input[0], attribute(node, "axis", -1)) if node and node.op_type == "Softmax" else None


def is_saturated(probabilities: Array) -> bool:
    """Says whether most rows have all of their weight on one value. Each row adds up to 1, whatever the axis."""
    rows, peaks = float(probabilities.sum(dtype=np.float64)), int((probabilities > 1 - _REST).sum())
    return probabilities.size > 1.5 * rows and peaks > rows / 2


def less_largest(scores: Array, axis: int) -> Array:
    """Returns the scores less each row's largest, since a softmax gives the same for any shift."""
    with np.errstate(invalid="ignore"):
        shifted: Array = scores - scores.max(axis, keepdims=True)
    return shifted

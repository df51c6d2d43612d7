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
    # Before opset 13, a row spans all axes from that one on.
    spans_the_rest: bool

    def less_largest(self, scores: Array) -> Array:
        """Returns the scores less each row's largest, since a softmax gives the same for any shift."""
        axes = tuple(range(self.axis % scores.ndim, scores.ndim)) if self.spans_the_rest else self.axis
        with np.errstate(invalid="ignore"):
            shifted: Array = scores - scores.max(axes, keepdims=True)
        return shifted


def softmax_behind(model: Model, output: str) -> Softmax | None:
    node, _ = source_of(model, output)
    if not node or node.op_type != "Softmax":
        return None
    is_old = model.graph.opset < 13
    return Softmax(node.input[0], attribute(node, "axis", 1 if is_old else -1), is_old)


def is_saturated(probabilities: Array) -> bool:
    """Says whether most rows have all of their weight on one value. Each row adds up to 1, whatever the axis."""
    rows, peaks = float(probabilities.sum(dtype=np.float64)), int((probabilities > 1 - _REST).sum())
    return probabilities.size > 1.5 * rows and peaks > rows / 2

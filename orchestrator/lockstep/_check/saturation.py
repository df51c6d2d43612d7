"""Finds the scores behind a softmax, a sigmoid or a tanh, whose output hides them once it has saturated."""

from dataclasses import dataclass

import numpy as np

from lockstep._check.blocks import blocks
from lockstep._check.ties import source_of
from lockstep._onnx.graph import attribute
from lockstep._onnx.model import Model
from lockstep_proto._tensors import Array

# A value is saturated if it is this near to a limit. A quantized probability gets no nearer than 1/256.
_NEAR_THE_LIMIT = 1e-2
# A sigmoid or a tanh is saturated if this share of its values is.
_MOST_VALUES = 0.9
_KEEP_THE_VALUES = ("Transpose", "QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class Squashing:
    """Describes the operator that an output comes from."""

    operator: str
    scores: str
    axis: int = -1
    # Before opset 13, a row of a softmax spans all axes from that one on.
    spans_the_rest: bool = False

    def _axes(self, scores: Array) -> tuple[int, ...]:
        return tuple(range(self.axis % scores.ndim, scores.ndim)) if self.spans_the_rest else (self.axis,)

    def aligned(self, scores: Array, like: Array) -> Array:
        """Returns the scores with each row shifted towards those of `like`, if that gives the same output."""
        if self.operator != "softmax" or not scores.size:
            return scores
        with np.errstate(invalid="ignore"):
            shifted: Array = scores - np.median(np.nan_to_num(scores - like), self._axes(scores), keepdims=True)
        return shifted

    def comparable(self, scores: Array) -> Array:
        """Returns the scores less each row's largest for a softmax, which gives the same for any shift."""
        if self.operator != "softmax" or not scores.size:
            return scores
        with np.errstate(invalid="ignore"):
            shifted: Array = scores - scores.max(self._axes(scores), keepdims=True)
        return shifted

    def is_saturated(self, output: Array) -> bool:
        if output.dtype.kind != "f" or not output.size:
            return False
        total, high, low = 0.0, 0, 0
        for _, [block] in blocks(np.atleast_1d(output)):
            total += float(block.sum(dtype=np.float64))
            high += int((np.abs(block) > 1 - _NEAR_THE_LIMIT).sum())
            low += int((block < _NEAR_THE_LIMIT).sum())
        if self.operator == "softmax":
            # Each row adds up to 1, whatever the axis, so the total counts the rows.
            return output.size > 1.5 * total and high > total / 2
        return (high + low if self.operator == "sigmoid" else high) > _MOST_VALUES * output.size


def squashing_behind(model: Model, output: str) -> Squashing | None:
    node, _ = source_of(model, output, _KEEP_THE_VALUES)
    if not node or node.op_type not in ("Softmax", "Sigmoid", "Tanh"):
        return None
    is_old = model.graph.opset < 13
    return Squashing(node.op_type.lower(), node.input[0], attribute(node, "axis", 1 if is_old else -1), is_old)

"""Tells a tie from a fault by the values, since ArgMax and TopK may pick other indices where values tie."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx

from lockstep._onnx.graph import attribute, names_read
from lockstep._onnx.model import Model
from lockstep_proto._tensors import Array, Tensors

_KEEPS_ORDER = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Ranking:
    """Describes the ArgMax, ArgMin or TopK that an output's indices come from."""

    # These name the tensor that is ranked, and along which axis.
    values: str
    axis: int


@dataclass(frozen=True)
class Replay:
    """Holds the outputs that a model gives on the plain engine, when its rankings pick what one backend picked."""

    picks: Tensors
    outputs: Tensors


def source_of(model: Model, output: str, also_past: Collection[str] = ()) -> tuple[onnx.NodeProto | None, str]:
    """Returns the node that computes an output's values, and the name that it gives them."""
    node = model.graph.makers.get(output)
    while node and node.op_type in (*_KEEPS_ORDER, *also_past):
        output = node.input[0]
        node = model.graph.makers.get(output)
    return node, output


def rankings_of(node: onnx.NodeProto) -> dict[str, Ranking]:
    """Returns the node's ranking if it has one, keyed by the name of its indices."""
    if node.op_type in ("ArgMax", "ArgMin"):
        return {node.output[0]: Ranking(node.input[0], attribute(node, "axis", 0))}
    return {node.output[1]: Ranking(node.input[0], attribute(node, "axis", -1))} if node.op_type == "TopK" else {}


def ranking_behind(model: Model, output: str) -> Ranking | None:
    node, output = source_of(model, output)
    return rankings_of(node).get(output) if node else None


def rankings_before(model: Model, outputs: Collection[str]) -> dict[str, Ranking]:
    """Returns every ranking whose indices these outputs depend on, keyed by the name of the indices."""
    makers = model.graph.makers
    seen = set(outputs)
    pending = [*outputs]
    while pending:
        if node := makers.get(pending.pop()):
            pending += (names := [name for name in names_read(node) if name not in seen])
            seen.update(names)
    return {name: found for name, node in makers.items() if name in seen and (found := rankings_of(node).get(name))}


def only_ties_differ(
    indices: Array, reference: Array, values: Array, axis: int, tolerance: float, noise: float = 0
) -> bool:
    """Values tie if they are within the relative `tolerance` or the absolute `noise` of each other."""
    shape = list(values.shape)
    shape[axis] = -1
    if not values.size or indices.size % (values.size // values.shape[axis]):
        return False
    ours, theirs = (picks.astype(np.int64).reshape(shape) for picks in (indices, reference))
    if any(picks.min() < 0 or picks.max() >= values.shape[axis] for picks in (ours, theirs)):
        return False
    if (np.diff(np.sort(ours, axis), axis=axis) == 0).any():  # One element was picked twice.
        return False
    our_values, their_values = (np.take_along_axis(values, picks, axis) for picks in (ours, theirs))
    if values.dtype.kind != "f":
        return bool(np.array_equal(our_values, their_values))
    return bool(np.allclose(our_values, their_values, rtol=tolerance, atol=noise, equal_nan=True))

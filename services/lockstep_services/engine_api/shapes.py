"""Reads from an ONNX node which shape or which elements it asks for. The engines do the moving."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from lockstep_services.engine_api.nodes import Node, wrap_axes

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def new_shape(node: Node, shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape that one of `RESHAPES` gives to its input."""
    blank = np.broadcast_to(False, tuple(shape))
    if node.op_type == "Flatten":
        axis = node.attribute("axis", 1)
        return math.prod(shape[:axis]), math.prod(shape[axis:])
    if node.op_type == "Reshape":
        copies_zeros = not node.attribute("allowzero", 0)
        sizes = enumerate(node.setting("shape", 1))
        return blank.reshape([shape[axis] if size == 0 and copies_zeros else size for axis, size in sizes]).shape
    axes = node.setting("axes", 1)
    if node.op_type == "Squeeze":
        return blank.squeeze(None if axes is None else tuple(np.atleast_1d(axes))).shape
    return np.expand_dims(blank, tuple(np.atleast_1d(axes))).shape


def split_sizes(node: Node, size: int) -> list[int]:
    count = node.attribute("num_outputs", node.output_count)
    part = math.ceil(size / count)
    return list(node.setting("split", 1) or [max(min(part, size - index * part), 0) for index in range(count)])


def slice_ranges(node: Node, shape: Sequence[int]) -> Iterator[tuple[int, range]]:
    """Yields each axis of a Slice with the positions that it keeps."""
    starts, ends = node.setting("starts", 1), node.setting("ends", 2)
    axes = wrap_axes(node.setting("axes", 3, range(len(starts))), len(shape))
    for axis, start, end, step in zip(axes, starts, ends, node.static(4, [1] * len(starts)), strict=True):
        # ONNX clamps a start before the first element to it, whichever way the slice runs.
        yield axis, range(shape[axis])[max(start, -shape[axis]) : end : step]


def padded_axes(node: Node, rank: int) -> Iterator[tuple[int, int, int]]:
    """Yields each axis of a Pad with what it gains before and after. A negative amount is cut off."""
    pads, axes = node.setting("pads", 1), wrap_axes(node.static(3, range(rank)), rank)
    return zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)


def reduced_axes(node: Node, rank: int) -> list[int]:
    everything = [] if node.attribute("noop_with_empty_axes", 0) else range(rank)
    axes = node.setting("axes", 1)
    return sorted(set(wrap_axes([axes] if isinstance(axes, int) else axes or everything, rank)))


def softmax_axes(node: Node, rank: int) -> list[int]:
    # Before opset 13, everything from the axis on is one row.
    return [node.axis(rank, -1)] if node.opset >= 13 else list(range(node.axis(rank, 1), rank))


def block_moves(node: Node, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """Returns DepthToSpace or SpaceToDepth as a shape, an order of its axes, and the final shape."""
    (n, c, h, w), b = shape, node.attribute("blocksize")
    blocks_first = node.require("mode", "DCR", "CRD") == "DCR"
    if node.op_type == "SpaceToDepth":
        order = (0, 3, 5, 1, 2, 4) if blocks_first else (0, 1, 3, 5, 2, 4)
        return (n, c, h // b, b, w // b, b), order, (n, c * b**2, h // b, w // b)
    final = (n, c // b**2, h * b, w * b)
    if blocks_first:
        return (n, b, b, c // b**2, h, w), (0, 3, 4, 1, 5, 2), final
    return (n, c // b**2, b, b, h, w), (0, 1, 4, 2, 5, 3), final

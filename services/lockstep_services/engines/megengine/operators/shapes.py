"""Translates the operators that move, pick or make elements without computing on them."""

import itertools
import math
from collections.abc import Sequence

import megengine.functional as F
import numpy as np
import onnx

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engine_api.shapes import RESHAPES, block_moves, new_shape, padded_axes, slice_ranges, split_sizes
from lockstep_services.engines.megengine.layouts import unblocked
from lockstep_services.engines.megengine.node import Node, Tensor, constant, operator


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    if tuple(x.shape) == tuple(shape):
        return x
    return F.broadcast_to(x.reshape((1,) * (len(shape) - x.ndim) + tuple(x.shape)), tuple(shape))


def along(x: Tensor, axis: int, index: object) -> Tensor:
    return x[(*[slice(None)] * axis, index)]


def take(x: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
    if list(indices) == list(range(x.shape[axis])):
        return x
    return along(unblocked(x), axis, constant(indices, "int32"))


def pad(x: Tensor, before: Sequence[int], after: Sequence[int], value: Tensor) -> Tensor:
    """Pads by concatenation, which is exact for every dtype and value."""
    for axis, counts in enumerate(zip(before, after, strict=True)):
        if any(counts):
            head, tail = ([broadcast(value, (*x.shape[:axis], n, *x.shape[axis + 1 :]))] if n else [] for n in counts)
            x = F.concat([*head, x, *tail], axis)
    return x


@operator("Identity")
def _identity(node: Node) -> Tensor:
    return node[0]


@operator("Dropout", static=(1, 2))
def _dropout(node: Node) -> Tensor:
    node.ignore("seed")
    if node.setting("ratio", 1, 0.5) and node.scalar(2, False):
        raise UnsupportedNode("training mode is not implemented")
    node.static(2)
    return (node[0], broadcast(constant(True, "bool"), node[0].shape)) if node.wants(1) else node[0]


@operator("Shape")
def _shape(node: Node) -> Tensor:
    return constant(node[0].shape[node.attribute("start", 0) : node.attribute("end")], "int64")


@operator("Size")
def _size(node: Node) -> Tensor:
    return constant(math.prod(node[0].shape), "int64")


@operator("ConstantOfShape", static=(0,))
def _constant_of_shape(node: Node) -> Tensor:
    proto = node.attribute("value")
    value = np.zeros((), np.float32) if proto is None else onnx.numpy_helper.to_array(proto).reshape(())
    return broadcast(constant(value, value.dtype), node.static(0))


@operator("Range")
def _range(node: Node) -> Tensor:
    start, limit, step = (node.scalar(index) for index in range(3))
    count = math.ceil((limit - start) / step)
    if count <= 0:
        raise UnsupportedNode("it makes an empty tensor")
    return node[0] + constant(range(count), "int32").astype(node[0].dtype) * node[2]


@operator(*RESHAPES, static=(1,))
def _reshape(node: Node) -> Tensor:
    return node[0].reshape(new_shape(node, node[0].shape))


@operator("Transpose")
def _transpose(node: Node) -> Tensor:
    x = node[0]
    order = node.attribute("perm", range(x.ndim)[::-1])
    return F.transpose(x, tuple(order)) if x.ndim > 1 else x


@operator("Expand", static=(1,))
def _expand(node: Node) -> Tensor:
    return broadcast(node[0], np.broadcast_shapes(node[0].shape, tuple(node.static(1))))


@operator("Tile", static=(1,))
def _tile(node: Node) -> Tensor:
    x = node[0]
    for axis, repeats in enumerate(node.static(1)):
        x = take(x, axis, list(range(x.shape[axis])) * repeats)
    return x


@operator("Concat")
def _concat(node: Node) -> Tensor:
    return F.concat(node.tensors(), node.axis(node[0].ndim))


@operator("Split", static=(1,))
def _split(node: Node) -> tuple[Tensor, ...]:
    x = node[0]
    axis = node.axis(x.ndim, 0)
    bounds = [0, *itertools.accumulate(split_sizes(node, x.shape[axis]))]
    return tuple(along(x, axis, slice(start, end)) for start, end in itertools.pairwise(bounds))


@operator("Slice", static=(1, 2, 3, 4))
def _slice(node: Node) -> Tensor:
    x = node[0]
    for axis, picked in slice_ranges(node, x.shape):
        if not picked:
            raise UnsupportedNode("it makes an empty tensor")
        if picked.step > 0:
            x = along(x, axis, slice(picked[0], picked[-1] + 1, min(picked.step, x.shape[axis])))
        else:
            x = take(x, axis, picked)
    return x


@operator("Gather")
def _gather(node: Node) -> Tensor:
    x, indices = node.tensors()
    axis = node.axis(x.ndim, 0)
    picked = along(unblocked(x), axis, indices.reshape(-1))
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _positions(shape: Sequence[int], axis: int) -> Tensor:
    """Returns each element's index along one axis."""
    line = constant(np.arange(shape[axis]).reshape([-1 if a == axis else 1 for a in range(len(shape))]), "int32")
    return broadcast(line, shape)


@operator("GatherElements")
def _gather_elements(node: Node) -> Tensor:
    x, indices = node.tensors()
    axis = node.axis(x.ndim, 0)
    index = [indices if a == axis else _positions(indices.shape, a) for a in range(x.ndim)]
    return unblocked(x)[tuple(part.reshape(-1) for part in index)].reshape(indices.shape)


@operator("GatherND")
def _gather_nd(node: Node) -> Tensor:
    x, indices = node.tensors()
    *outer, depth = indices.shape
    batch = [_positions(outer, axis).reshape(-1) for axis in range(node.attribute("batch_dims", 0))]
    rows = indices.reshape(-1, depth)
    picked = unblocked(x)[(*batch, *(rows[:, column] for column in range(depth)))]
    return picked.reshape((*outer, *x.shape[len(batch) + depth :]))


@operator("Pad", static=(1, 3))
def _pad(node: Node) -> Tensor:
    x = node[0]
    mode = node.require("mode", "constant", "reflect", "edge", "wrap")
    value = node[2].reshape(()) if node.has(2) else constant(node.attribute("value", 0), x.dtype)
    for axis, before, after in padded_axes(node, x.ndim):
        if min(before, after) < 0:
            x = along(x, axis, slice(max(-before, 0), x.shape[axis] - max(-after, 0)))
            before, after = max(before, 0), max(after, 0)
        if mode == "constant":
            head, tail = ([count if a == axis else 0 for a in range(x.ndim)] for count in (before, after))
            x = pad(x, head, tail, value)
        else:
            x = take(x, axis, np.pad(np.arange(x.shape[axis]), (before, after), mode).tolist())
    return x


@operator("DepthToSpace", "SpaceToDepth")
def _move_blocks(node: Node) -> Tensor:
    split, order, shape = block_moves(node, node[0].shape)
    return F.transpose(node[0].reshape(split), order).reshape(shape)

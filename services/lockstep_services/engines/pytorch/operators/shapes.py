"""Translates the operators that move or make elements without computing on them."""

import math

import numpy as np
import onnx
import torch
from torch.nn import functional as F

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engine_api.shapes import RESHAPES, block_moves, new_shape, padded_axes, slice_ranges, split_sizes
from lockstep_services.engines.pytorch.dtypes import from_array
from lockstep_services.engines.pytorch.node import Node, Tensor, operator


def along(x: Tensor, axis: int, index: object) -> Tensor:
    return x[(*[slice(None)] * axis, index)]


def pad(x: Tensor, amounts: list[tuple[int, int]], value: float = 0) -> Tensor:
    """Pads the last axes, each by a pair of amounts. A negative amount is cut off."""
    flat = [amount for pair in reversed(amounts) for amount in pair]
    return F.pad(x, flat, value=value) if any(flat) else x


@operator("Identity")
def _identity(node: Node) -> Tensor:
    return node[0]


@operator("Dropout")
def _dropout(node: Node) -> Tensor:
    node.ignore("seed", "ratio", "is_test")
    x, _ = node[0], node.optional(1)
    if node.scalar(2, False) and node.scalar(1, 0.5):
        raise UnsupportedNode("training mode is not implemented")
    return (x, torch.ones_like(x, dtype=torch.bool)) if node.wants(1) else x


@operator("Constant")
def _constant(node: Node) -> Tensor:
    if (proto := node.attribute("value")) is not None:
        return from_array(onnx.numpy_helper.to_array(proto))
    for kind, dtype in (("float", torch.float32), ("int", torch.int64)):
        if (value := node.attribute(f"value_{kind}", node.attribute(f"value_{kind}s"))) is not None:
            return torch.tensor(value, dtype=dtype)
    raise UnsupportedNode("strings and sparse tensors are not implemented")


@operator("Shape")
def _shape(node: Node) -> Tensor:
    return torch.tensor(node[0].shape[node.attribute("start", 0) : node.attribute("end")], dtype=torch.int64)


@operator("Size")
def _size(node: Node) -> Tensor:
    return torch.tensor(node[0].numel())


@operator("ConstantOfShape")
def _constant_of_shape(node: Node) -> Tensor:
    proto = node.attribute("value")
    value = torch.zeros(()) if proto is None else from_array(onnx.numpy_helper.to_array(proto).reshape(()))
    return value.expand(node.static(0)).contiguous()


@operator("Range")
def _range(node: Node) -> Tensor:
    node.ignore("stash_type")
    (start, limit, step), dtype = (node.scalar(index) for index in range(3)), node[0].dtype
    if not dtype.is_floating_point:
        return torch.arange(start, start + len(range(start, limit, step)) * step, step, dtype=dtype)
    return (start + torch.arange(max(math.ceil((limit - start) / step), 0), dtype=torch.float64) * step).to(dtype)


@operator(*RESHAPES)
def _reshape(node: Node) -> Tensor:
    return node[0].reshape(new_shape(node, node[0].shape))


@operator("Transpose")
def _transpose(node: Node) -> Tensor:
    axes = tuple(node.attribute("perm", range(node[0].ndim)[::-1]))
    # An export merges the two transposes of attention's keys. torch.compile would take that for the first of them.
    return node[0].permute(0, 2, 1, 3).transpose(-2, -1) if axes == (0, 2, 3, 1) else node[0].permute(axes)


@operator("Expand")
def _expand(node: Node) -> Tensor:
    return node[0].expand(np.broadcast_shapes(tuple(node[0].shape), tuple(node.static(1))))


@operator("Tile")
def _tile(node: Node) -> Tensor:
    return node[0].repeat(node.static(1))


@operator("Concat")
def _concat(node: Node) -> Tensor:
    return torch.cat(node.tensors(), node.attribute("axis", 1))


@operator("Split")
def _split(node: Node) -> tuple[Tensor, ...]:
    x = node[0]
    axis = node.axis(x.ndim, 0)
    return tuple(torch.split_with_sizes(x, split_sizes(node, x.shape[axis]), axis))


@operator("Slice")
def _slice(node: Node) -> Tensor:
    x = node[0]
    for axis, picked in slice_ranges(node, x.shape):
        if picked != range(x.shape[axis]):
            rising = picked[:: 1 if picked.step > 0 else -1]
            step = min(rising.step, x.shape[axis])
            x = along(x, axis, slice(rising[0], rising[-1] + 1, step) if picked else slice(0, 0))
            x = x if picked.step > 0 else x.flip(axis)
    return x


@operator("Pad")
def _pad(node: Node) -> Tensor:
    x, mode = node[0], node.require("mode", "constant", "reflect", "edge", "wrap")
    amounts = [(0, 0)] * x.ndim
    for axis, before, after in padded_axes(node, x.ndim):
        amounts[axis] = (before, after)
    node.ignore("value")
    value: Tensor = node.optional(2)
    if mode == "constant":
        if node.is_constant(2):
            return pad(x, amounts, node.attribute("value", node.scalar(2, 0)))
        return torch.where(pad(torch.ones_like(x, dtype=torch.bool), amounts), pad(x, amounts), value.reshape(()))
    x = pad(x, [(min(before, 0), min(after, 0)) for before, after in amounts])
    amounts = [(max(before, 0), max(after, 0)) for before, after in amounts]
    is_short = all(max(pair) < size for pair, size in zip(amounts, x.shape, strict=True))
    if x.is_floating_point() and 3 <= x.ndim <= 5 and amounts[:2] == [(0, 0)] * 2 and is_short and mode != "wrap":
        flat = [amount for pair in reversed(amounts[2:]) for amount in pair]
        return F.pad(x, flat, "reflect" if mode == "reflect" else "replicate")
    for axis, pair in enumerate(amounts):
        if any(pair):
            x = x.index_select(axis, torch.tensor(np.pad(np.arange(x.shape[axis]), pair, mode)))
    return x


@operator("DepthToSpace", "SpaceToDepth")
def _move_blocks(node: Node) -> Tensor:
    split, order, shape = block_moves(node, node[0].shape)
    return node[0].reshape(split).permute(order).reshape(shape)


@operator("Trilu")
def _triangle(node: Node) -> Tensor:
    x, is_upper = node[0], node.attribute("upper", 1)
    if node.is_constant(1):
        return (torch.triu if is_upper else torch.tril)(x, node.scalar(1, 0))
    diagonals = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]
    return torch.where(diagonals >= node[1] if is_upper else diagonals <= node[1], x, x.new_zeros(()))

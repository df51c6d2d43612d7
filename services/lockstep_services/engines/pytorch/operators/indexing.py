"""Translates the operators that read or write elements at given indices."""

import math

import torch

from lockstep_services.engines.pytorch.node import Node, Tensor, operator

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _from_start(indices: Tensor, size: int) -> Tensor:
    """Counts negative indices from the start. One that is out of range stays so, and PyTorch refuses it."""
    indices = indices if indices.dtype == torch.int64 else indices.long()
    return torch.where(indices < 0, indices + size, indices)


@operator("Gather")
def _gather(node: Node) -> Tensor:
    x, indices = node.tensors()
    axis = node.axis(x.ndim, 0)
    if node.is_constant(1) and indices.ndim == 0:
        return x.select(axis, node.scalar(1))
    picked = x.index_select(axis, _from_start(indices, x.shape[axis]).reshape(-1))
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherElements")
def _gather_elements(node: Node) -> Tensor:
    x, indices = node.tensors()
    axis = node.axis(x.ndim, 0)
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@operator("GatherND")
def _gather_nd(node: Node) -> Tensor:
    x, indices = node.tensors()
    *outer, depth = indices.shape
    batch = [
        torch.arange(outer[axis]).reshape(-1, *[1] * (len(outer) - axis - 1)).expand(outer).reshape(-1)
        for axis in range(node.attribute("batch_dims", 0))
    ]
    picked = x[(*batch, *indices.reshape(-1, depth).unbind(1))]
    return picked.reshape((*outer, *x.shape[len(batch) + depth :]))


def _scatter(node: Node, x: Tensor, axis: int, indices: Tensor, updates: Tensor) -> Tensor:
    reduction = node.require("reduction", "none", *_REDUCTIONS)
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@operator("ScatterElements", "Scatter")
def _scatter_elements(node: Node) -> Tensor:
    x, indices, updates = node.tensors()
    axis = node.axis(x.ndim, 0)
    return _scatter(node, x, axis, _from_start(indices, x.shape[axis]), updates)


@operator("ScatterND")
def _scatter_nd(node: Node) -> Tensor:
    x, indices, updates = node.tensors()
    depth = indices.shape[-1]
    rows = torch.zeros(math.prod(indices.shape[:-1]), dtype=torch.int64)
    for axis in range(depth):
        rows = rows * x.shape[axis] + _from_start(indices[..., axis].reshape(-1), x.shape[axis])
    width = math.prod(x.shape[depth:])
    flat, updates = x.reshape(math.prod(x.shape[:depth]), width), updates.reshape(len(rows), width)
    return _scatter(node, flat, 0, rows[:, None].expand(-1, width), updates).reshape(x.shape)


@operator("OneHot")
def _one_hot(node: Node) -> Tensor:
    indices, depth, values = node[0].long(), int(node.scalar(1)), node[2]
    axis = node.axis(indices.ndim + 1, -1)
    classes = torch.arange(depth).reshape(-1, *[1] * (indices.ndim - axis))
    return torch.where(_from_start(indices, depth).unsqueeze(axis) == classes, values[1], values[0])


@operator("NonZero")
def _non_zero(node: Node) -> Tensor:
    return node[0].nonzero().t()

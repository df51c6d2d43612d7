"""Records an ONNX model so that one recording serves every size."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch

from lockstep_services.engine_api.nodes import OperatorTable, wrap_axes
from lockstep_services.engine_api.onnx_models import attributes_of
from lockstep_services.engines.pytorch import any_size
from lockstep_services.engines.pytorch.dtypes import from_array
from lockstep_services.engines.pytorch.node import OPERATORS, Node, Tensor
from lockstep_services.engines.pytorch.recording import NotRecordable, record

# These take the place of the translations that work sizes out in Python.
TRANSLATIONS = OperatorTable()
_operator = TRANSLATIONS.register


def _sizes(node: Node, name: str, index: int) -> Tensor:
    """Returns a list that older opsets give as an attribute, and newer ones as an input."""
    return node[index] if node.has(index) else torch.tensor(node.attribute(name))


@_operator("Shape")
def _shape(node: Node) -> Tensor:
    return any_size.shape(node[0], node.attribute("start", 0), node.attribute("end"))


@_operator("Size")
def _size(node: Node) -> Tensor:
    return any_size.shape(node[0], 0, None).prod()


@_operator("Reshape")
def _reshape(node: Node) -> Tensor:
    return any_size.reshape(node[0], _sizes(node, "shape", 1), not node.attribute("allowzero", 0))


@_operator("Flatten")
def _flatten(node: Node) -> Tensor:
    return any_size.flatten(node[0], node.attribute("axis", 1))


@_operator("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x, axes = node[0], node.setting("axes", 1)
    if axes is None:
        return x.squeeze()
    for axis in sorted(wrap_axes([axes] if isinstance(axes, int) else axes, x.ndim), reverse=True):
        x = x.squeeze(axis)
    return x


@_operator("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    x, axes = node[0], node.setting("axes", 1)
    axes = [axes] if isinstance(axes, int) else axes
    for axis in sorted(wrap_axes(axes, x.ndim + len(axes))):
        x = x.unsqueeze(axis)
    return x


@_operator("Expand")
def _expand(node: Node) -> Tensor:
    return any_size.expand(node[0], node[1])


@_operator("ConstantOfShape")
def _constant_of_shape(node: Node) -> Tensor:
    proto = node.attribute("value")
    value = torch.zeros(()) if proto is None else from_array(onnx.numpy_helper.to_array(proto).reshape(()))
    return any_size.expand(value, node[0]).contiguous()


@_operator("Tile")
def _tile(node: Node) -> Tensor:
    return any_size.tile(node[0], node[1])


@_operator("Range")
def _range(node: Node) -> Tensor:
    node.ignore("stash_type")
    return any_size.arange(*node.tensors())


@_operator("Slice")
def _slice(node: Node) -> Tensor:
    starts, ends = _sizes(node, "starts", 1), _sizes(node, "ends", 2)
    axes = wrap_axes(node.setting("axes", 3, range(len(starts))), node[0].ndim)
    return any_size.strided(node[0], starts, ends, axes, node.static(4, [1] * len(axes)))


@_operator("Gather")
def _gather(node: Node) -> Tensor:
    if node.is_constant(1) and node[1].ndim == 0:
        return OPERATORS["Gather"].translate(node)
    return any_size.take(node[0], node.axis(node[0].ndim, 0), node[1])


@_operator("GatherND")
def _gather_nd(node: Node) -> Tensor:
    if node.attribute("batch_dims", 0):
        return OPERATORS["GatherND"].translate(node)
    return node[0][node[1].unbind(-1)]


def _pads_by_size(node: onnx.NodeProto) -> bool:
    """Says whether a window's padding depends on the remainder of a size, which a few sizes may not show."""
    settings = attributes_of(node) if any(word in node.op_type for word in ("Conv", "Pool")) else {}
    pads = settings.get("pads", [])
    is_uneven = pads[: len(pads) // 2] != pads[len(pads) // 2 :] or settings.get("auto_pad", "").startswith("SAME")
    return max(settings.get("strides", [1])) > 1 and bool(is_uneven or settings.get("ceil_mode"))


def _are_equal(one: Any, other: Any) -> bool:
    pairs = zip(one.buffers(), other.buffers(), strict=True)
    return bool(one.code == other.code) and all(
        (a.shape, a.data_ptr()) == (b.shape, b.data_ptr()) or torch.equal(a, b) for a, b in pairs
    )


def check_any_size(model: onnx.ModelProto, module: Any, recorded: Any, requests: Sequence[Sequence[Tensor]]) -> None:
    """Raises NotRecordable unless the module makes the very same calls for each of these requests."""
    if any(map(_pads_by_size, model.graph.node)):
        raise NotRecordable("the padding of its windows depends on the size")
    if not all(_are_equal(recorded, record(module, tensors)) for tensors in requests):
        raise NotRecordable("its calls depend on the size")

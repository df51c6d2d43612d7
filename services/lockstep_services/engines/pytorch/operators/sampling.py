"""Translates the operators that read an image at computed places, or put its patches back together."""

from torch.nn import functional as F

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engines.pytorch.node import Node, Tensor, operator

# Opset 20 renamed two of the modes.
_MODES = {"linear": "bilinear", "cubic": "bicubic"}


@operator("GridSample")
def _grid_sample(node: Node) -> Tensor:
    x, grid = node.tensors()
    mode = node.attribute("mode", "linear")
    mode = _MODES.get(mode, mode)
    if not x.is_floating_point() or x.ndim not in ((4,) if mode == "bicubic" else (4, 5)):
        raise UnsupportedNode("it is implemented for images and volumes of floats")
    corners = bool(node.attribute("align_corners", 0))
    return F.grid_sample(x, grid.to(x.dtype), mode, node.attribute("padding_mode", "zeros"), corners)


@operator("AffineGrid", static=(1,))
def _affine_grid(node: Node) -> Tensor:
    size = [*map(int, node.static(1))]
    if 1 in size[2:]:  # PyTorch puts the only point of such an axis in the middle, and ONNX at the start.
        raise UnsupportedNode("it is not implemented for a side of 1")
    return F.affine_grid(node[0], size, bool(node.attribute("align_corners", 0)))


@operator("Col2Im", static=(1, 2))
def _col2im(node: Node) -> Tensor:
    image, block = ([*map(int, node.static(index))] for index in (1, 2))
    pads = node.attribute("pads", [0] * 4)
    if len(image) != 2 or pads[:2] != pads[2:]:
        raise UnsupportedNode("it is implemented for images with the same padding on both sides")
    return F.fold(node[0], image, block, node.attribute("dilations", 1), pads[:2], node.attribute("strides", 1))

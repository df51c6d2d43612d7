"""Translates Resize, with `interpolate` where that reads the same elements as ONNX does."""

import functools

import numpy as np
import torch
from torch.nn import functional as F

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engine_api.resize import plan_resize, scales_and_sizes
from lockstep_services.engines.pytorch.node import Node, Tensor, operator

_MODES = (("nearest", None), ("nearest-exact", None), ("linear", False), ("linear", True))
_LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}


@functools.lru_cache(1024)
def _reads(mode: str, corners: bool | None, size: int, positions: tuple[float, ...]) -> bool:
    """Says whether `interpolate` reads these positions, which resizing a ramp reveals."""
    ramp = torch.arange(size, dtype=torch.float32).reshape(1, 1, size)
    read = F.interpolate(ramp, len(positions), mode=mode, align_corners=corners)
    return bool(np.allclose(read.flatten().tolist(), positions, rtol=1e-6, atol=1e-6))


def _bicubic(node: Node, x: Tensor) -> Tensor:
    for name, value in (("cubic_coeff_a", -0.75), ("antialias", 0), ("exclude_outside", 0)):
        node.require(name, value)
    node.require("keep_aspect_ratio_policy", "stretch")
    node.ignore("nearest_mode", "extrapolation_value")
    coordinates = node.require("coordinate_transformation_mode", "half_pixel", "pytorch_half_pixel", "align_corners")
    scales, sizes = scales_and_sizes(node)
    wanted: list[float] = list(x.shape)
    for index, axis in enumerate(node.attribute("axes", range(x.ndim))):
        wanted[axis] = sizes[index] if sizes else x.shape[axis] * scales[index]
    if x.ndim != 4 or wanted[:2] != list(x.shape[:2]) or any(size % 1 or size == 1 for size in wanted[2:]):
        raise UnsupportedNode("mode=cubic is implemented only for an image's height and width, and for whole sizes")
    return F.interpolate(x, [*map(int, wanted[2:])], mode="bicubic", align_corners=coordinates == "align_corners")


@operator("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    x = node[0]
    if node.attribute("mode") == "cubic":
        return _bicubic(node, x)
    plans = sorted(plan_resize(node, x.shape), key=lambda plan: plan.axis)
    if x.ndim in _LINEAR and x.is_floating_point() and [plan.axis for plan in plans] == [*range(2, x.ndim)]:
        for mode, corners in _MODES:
            if all(_reads(mode, corners, x.shape[plan.axis], tuple(plan.positions.tolist())) for plan in plans):
                size = [len(plan.positions) for plan in plans]
                return F.interpolate(x, size, mode=_LINEAR[x.ndim] if mode == "linear" else mode, align_corners=corners)
    for plan in plans:
        low = x.index_select(plan.axis, torch.tensor(plan.low))
        if plan.low == plan.high:
            x = low
        elif x.is_floating_point():
            share = torch.tensor(plan.share_of_high(x.ndim), dtype=x.dtype)
            x = torch.lerp(low, x.index_select(plan.axis, torch.tensor(plan.high)), share)
        else:
            raise UnsupportedNode("mode=linear is implemented for floats only")
    return x

"""Replaces the converter's operators where those are wrong."""

import itertools
import math
from typing import Any

import onnx
import torch

from lockstep_services.engine_api.onnx_models import attributes_of


class _InverseRealFourier(torch.nn.Module):
    """Inverts a one-sided spectrum, which the converter takes for a whole one."""

    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Any, length: Any = None, axis: Any = None) -> Any:
        spectrum = x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])
        along = (self.axis if axis is None else int(axis)) % x.ndim
        return torch.fft.irfft(spectrum, None if length is None else int(length), along).unsqueeze(-1)


class _Hamming(torch.nn.Module):
    """Uses the current coefficients, where the converter has those that ONNX used before opset 29."""

    def __init__(self, converted: Any) -> None:
        super().__init__()
        self.converted = converted

    def forward(self, size: Any) -> Any:
        dtype = self.converted(size).dtype
        length = int(size) + 1 if self.converted.periodic else int(size)
        return torch.hamming_window(length, periodic=False)[: int(size)].to(dtype)


class _GreyImage(torch.nn.Module):
    """Weighs the decoded colours as ONNX's tests do, where the converter takes a JPEG's own luma."""

    def __init__(self, converted: Any) -> None:
        super().__init__()
        self.in_colour = type(converted)("RGB")

    def forward(self, encoded: Any) -> Any:
        return (
            (self.in_colour(encoded).double() @ torch.tensor([[0.299], [0.587], [0.114]], dtype=torch.float64))
            .round()
            .byte()
        )


class _Suppression(torch.nn.Module):
    """The converter changes its boxes in place, once for each class, and drops negative scores."""

    def __init__(self, node: onnx.NodeProto) -> None:
        super().__init__()
        self.has_centres = attributes_of(node).get("center_point_box", 0)
        self.given = [index for index, name in enumerate(node.input[2:]) if name]

    def forward(self, boxes: Any, scores: Any, *limits: Any) -> Any:
        from torchvision.ops import nms

        given = {index: limit.item() for index, limit in zip(self.given, limits, strict=True)}
        first, second = boxes.split(2, -1)
        if self.has_centres:
            first, second = first - second / 2, first + second / 2
        corners = torch.cat([torch.minimum(first, second), torch.maximum(first, second)], -1)
        rows = [torch.zeros((0, 3), dtype=torch.int64, device=boxes.device)]
        for image, kind in itertools.product(*map(range, scores.shape[:2])):
            [places] = torch.where(scores[image, kind] > given.get(2, -math.inf))
            kept = places[nms(corners[image, places], scores[image, kind, places], given.get(1, 0.0))][
                : max(given.get(0, 0), 0)
            ]
            rows.append(torch.stack([torch.full_like(kept, image), torch.full_like(kept, kind), kept], 1))
        return torch.cat(rows)


class _InItsOwnType(torch.nn.Module):
    """Casts back a result that the converter has promoted to float."""

    def __init__(self, converted: Any) -> None:
        super().__init__()
        self.converted = converted

    def forward(self, x: Any) -> Any:
        return self.converted(x if x.is_floating_point() else x.double()).to(x.dtype)


def replacement(node: onnx.NodeProto, converted: Any, opset: int) -> Any:
    """Returns the module to run for a node, which is `converted` unless that needs replacing."""
    attributes = attributes_of(node)
    if node.op_type == "DFT" and attributes.get("inverse") and attributes.get("onesided"):
        return _InverseRealFourier(converted.dim)
    if node.op_type == "ImageDecoder" and attributes.get("pixel_format") == "Grayscale":
        return _GreyImage(converted)
    if node.op_type == "HammingWindow" and opset >= 29:
        return _Hamming(converted)
    if node.op_type == "NonMaxSuppression":
        return _Suppression(node)
    return _InItsOwnType(converted) if node.op_type == "Shrink" else converted

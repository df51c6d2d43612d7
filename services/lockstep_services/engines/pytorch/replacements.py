"""Replaces the converter's operators where those are wrong, or slower than PyTorch's own kernel."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch

from lockstep_services.engine_api.onnx_models import attributes_of
from lockstep_services.engine_api.resize import plan_resize


class _LayerNorm(torch.nn.Module):
    """Normalises with one kernel, where the converter spells the formula out in nine calls."""

    def __init__(self, spelled_out: Any) -> None:
        super().__init__()
        self.spelled_out = spelled_out

    def forward(self, x: Any, scale: Any, bias: Any = None) -> Any:
        shape = x.shape[self.spelled_out.axis :]
        if scale.shape != shape or (bias is not None and bias.shape != shape):
            return self.spelled_out(x, scale, bias)[0]
        return torch.nn.functional.layer_norm(x, shape, scale, bias, self.spelled_out.eps)


class _Sign(torch.nn.Module):
    """Gives NaN for NaN as ONNX's Sign does, where torch.sign gives 0."""

    def forward(self, x: Any) -> Any:
        return torch.where(x.isnan(), x, x.sign())


class _InstanceNorm(torch.nn.Module):
    """Applies the scale and the bias, which the converter drops unless they are initializers."""

    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon

    def forward(self, x: Any, scale: Any, bias: Any) -> Any:
        return torch.nn.functional.group_norm(x, x.shape[1], scale, bias, self.epsilon)


class _KeepingDtype(torch.nn.Module):
    """Keeps the first input's type as ONNX does, where PyTorch promotes it."""

    def __init__(self, converted: Any) -> None:
        super().__init__()
        self.converted = converted

    def forward(self, first: Any, *rest: Any) -> Any:
        result = self.converted(first, *rest)
        return result if result.dtype == first.dtype else result.to(first.dtype)


class _LpNorm(torch.nn.Module):
    """Avoids dividing by a norm of zero, which the converter does."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        super().__init__()
        self.p, self.axis = attributes.get("p", 2), attributes.get("axis", -1)

    def forward(self, x: Any) -> Any:
        norm = torch.linalg.vector_norm(x, self.p, self.axis, keepdim=True)
        return x / torch.where(norm == 0, 1, norm)


def _dynamic_quantize(x: Any) -> Any:
    """Quantizes with a scale of 1 for an input of zeros, where the converter takes 0."""
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = torch.where(low == high, 1, (high - low) / 255)
    zero = (-low / scale).clamp(0, 255).round()
    return ((x / scale).round() + zero).clamp(0, 255).to(torch.uint8), scale, zero.to(torch.uint8)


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


class _Resize(torch.nn.Module):
    """Resizes in ONNX's coordinate and rounding modes.

    The converter hands them all to `interpolate`, which has only some.
    """

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        super().__init__()
        self.attributes = attributes

    def forward(self, x: Any, region: Any = None, scales: Any = None, sizes: Any = None) -> Any:
        scales, sizes = ([] if values is None else values.tolist() for values in (scales, sizes))
        plans = list(plan_resize(self.attributes, x.shape, scales, sizes))
        if x.ndim == 4 and x.is_floating_point() and [plan.axis for plan in plans] == [2, 3]:
            size = [len(plan.positions) for plan in plans]
            for mode in ("nearest", "nearest-exact", "bilinear"):
                if all(_interpolate_reads(mode, x.shape[plan.axis], plan.positions) for plan in plans):
                    return torch.nn.functional.interpolate(x, size, mode=mode)
        for plan in plans:
            low = x.index_select(plan.axis, torch.tensor(plan.low))
            if plan.low == plan.high:
                x = low
            else:
                share = torch.tensor(plan.share_of_high(x.ndim), dtype=x.dtype)
                x = torch.lerp(low, x.index_select(plan.axis, torch.tensor(plan.high)), share)
        return x


def _interpolate_reads(mode: str, size: int, positions: Any) -> bool:
    """Says whether `interpolate` reads these positions, which resizing a ramp reveals."""
    ramp = torch.arange(size, dtype=torch.float32).reshape(1, 1, 1, size)
    read = torch.nn.functional.interpolate(ramp, (1, len(positions)), mode=mode)
    return bool(np.allclose(read.flatten().tolist(), positions, rtol=1e-6, atol=1e-6))


def replacement(node: onnx.NodeProto, converted: Any, opset: int, *, stock: bool) -> Any:
    """Returns the module to run for a node, which is `converted` unless that needs replacing."""
    attributes = attributes_of(node)
    if node.op_type == "LpNormalization":
        return _LpNorm(attributes)
    if node.op_type == "DynamicQuantizeLinear":
        # Only the method is replaced, because the converter knows by the class that it has three outputs.
        converted.forward = _dynamic_quantize
    if node.op_type == "DFT" and attributes.get("inverse") and attributes.get("onesided"):
        return _InverseRealFourier(converted.dim)
    if node.op_type == "ImageDecoder" and attributes.get("pixel_format") == "Grayscale":
        return _GreyImage(converted)
    if node.op_type == "HammingWindow" and opset >= 29:
        return _Hamming(converted)
    if node.op_type == "LayerNormalization" and len(node.output) == 1 and not stock:
        return _LayerNorm(converted)
    if node.op_type == "InstanceNormalization":
        return _InstanceNorm(attributes.get("epsilon", 1e-5))
    if node.op_type in ("Pow", "Range"):
        return _KeepingDtype(converted)
    if node.op_type == "Sign":
        return _Sign()
    if node.op_type == "Resize" and opset >= 11:
        # This is the one cubic mode that `interpolate` shares with ONNX.
        plain_cubic = {
            "mode": "cubic", "coordinate_transformation_mode": "half_pixel", "cubic_coeff_a": -0.75,
            "antialias": 0, "exclude_outside": 0, "keep_aspect_ratio_policy": "stretch",
        }  # fmt: skip
        if "mode" not in attributes or any(attributes.get(k, v) != v for k, v in plain_cubic.items()):
            return _Resize(attributes)
    return converted

"""Defines the quantization parameters, which are all that a quantized model has besides its float graph."""

from dataclasses import dataclass
from typing import Any

import torch

_SMALLEST_SCALE = 1e-12
_LARGEST_BIAS = 1 << 30


@dataclass(frozen=True)
class QuantParams:
    """Maps one whole activation to unsigned codes from 0 to `top`."""

    scale: float
    zero: int
    top: int

    @staticmethod
    def between(low: float, high: float, bits: int) -> "QuantParams":
        low, high, top = min(low, 0.0), max(high, 0.0), (1 << bits) - 1
        scale = max((high - low) / top, _SMALLEST_SCALE) if high > low else 1 / top
        return QuantParams(scale, min(round(-low / scale), top), top)

    def rounded(self, x: Any) -> Any:
        """Fake-quantizes a tensor. Gradients pass through unchanged within the range."""
        return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero, 0, self.top)


@dataclass
class Plan:
    """Says which layers and tensors of a model are quantized, and how."""

    # These are the positions of the layers that are quantized.
    layers: list[int]
    # This is the result of `shared_quantized_tensors`.
    rounded: dict[str, str]
    # This holds each tensor's lowest and highest value. It is None if each call takes them from its own input.
    ranges: dict[str, list[float]] | None
    weight_scale: str
    weight_bits: int
    activation_bits: int

    def params(self, tensor: str) -> QuantParams:
        assert self.ranges is not None
        low, high = self.ranges[self.rounded.get(tensor, tensor)]
        return QuantParams.between(low, high, self.activation_bits)

    @property
    def largest_weight(self) -> int:
        return (1 << (self.weight_bits - 1)) - 1

    def weight_scales(self, weight: Any, bias: Any, axis: int, input_tensor: str) -> Any:
        """Returns one scale for each output channel, even where they are all the same."""
        scales = weight.detach().movedim(axis, 0).flatten(1).abs().amax(1) / self.largest_weight
        # A channel with next to no weights may have a large bias.
        if bias is not None and self.ranges is not None:
            scales = torch.maximum(scales, bias.detach().abs() / self.params(input_tensor).scale / _LARGEST_BIAS)
        scales = scales.clamp(min=_SMALLEST_SCALE)
        if self.weight_scale == "per_tensor":
            return scales.max().repeat(len(scales))
        return scales.double().log2().ceil().exp2().float() if self.weight_scale == "power2" else scales

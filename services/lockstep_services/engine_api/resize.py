"""Works out which input elements each output element of an ONNX Resize reads. The engines do the reading."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep_proto._tensors import Array

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# These are the supported values, with the default first.
_CHOICES: dict[str, Sequence[Any]] = {
    "mode": ("nearest", "linear"),
    "nearest_mode": tuple(_ROUNDINGS),
    "coordinate_transformation_mode": (
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    ),
    "antialias": (0,),
    "keep_aspect_ratio_policy": ("stretch",),
}  # fmt: skip
# The last three apply only to the modes that are refused.
ATTRIBUTES = (*_CHOICES, "axes", "cubic_coeff_a", "exclude_outside", "extrapolation_value")


@dataclass(frozen=True)
class AxisPlan:
    """Says how one axis is resized."""

    axis: int
    # This holds the input position of each output element. A fractional position blends two elements.
    positions: Array

    @property
    def low(self) -> list[int]:
        return [int(position) for position in np.floor(self.positions)]

    @property
    def high(self) -> list[int]:
        return [int(position) for position in np.ceil(self.positions)]

    def share_of_high(self, rank: int) -> Array:
        share: Array = (self.positions - np.floor(self.positions)).astype(np.float32)
        return share.reshape(-1, *[1] * (rank - self.axis - 1))


def _positions(coordinates: str, size: int, new_size: int, scale: float) -> Array:
    # This computes in float32, so that ties fall as they do in ONNX Runtime.
    position, factor = np.arange(new_size, dtype=np.float32), np.float32(scale)
    if coordinates == "asymmetric":
        return position / factor
    if coordinates == "align_corners":
        if abs(size * scale - new_size) > 1e-4:
            raise NotImplementedError("engines disagree on align_corners with a scale that gives a fractional size")
        return position * (size - 1) / max(new_size - 1, 1)
    if coordinates == "pytorch_half_pixel" and new_size == 1:
        return position
    shift = size / 2 * (1 - new_size / (scale * size)) if coordinates == "half_pixel_symmetric" else 0
    return (position + 0.5) / factor - 0.5 + shift


def plan_resize(
    attributes: Mapping[str, Any], shape: Sequence[int], scales: Sequence[float], sizes: Sequence[int]
) -> Iterator[AxisPlan]:
    """Yields a plan for each axis that changes. Raises NotImplementedError for a mode that it does not know."""
    chosen = {name: attributes.get(name, choices[0]) for name, choices in _CHOICES.items()}
    for name, value in chosen.items():
        if value not in _CHOICES[name]:
            raise NotImplementedError(f"{name}={value} is not implemented")
    for index, axis in enumerate(attributes.get("axes", range(len(shape)))):
        size = shape[axis]
        scale = sizes[index] / size if sizes else scales[index]
        new_size = sizes[index] if sizes else int(np.float32(size) * np.float32(scale))
        if scale != 1:
            positions = _positions(chosen["coordinate_transformation_mode"], size, new_size, scale)
            if chosen["mode"] == "nearest":
                positions = _ROUNDINGS[chosen["nearest_mode"]](positions)
            yield AxisPlan(axis % len(shape), np.clip(positions, 0, size - 1))

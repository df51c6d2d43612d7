"""Works out which input elements each output element of an ONNX Resize reads. The engines do the reading."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engine_api.nodes import Node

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
            raise UnsupportedNode("engines disagree on align_corners with a scale that gives a fractional size")
        return position * (size - 1) / max(new_size - 1, 1)
    if coordinates == "pytorch_half_pixel" and new_size == 1:
        return position
    shift = size / 2 * (1 - new_size / (scale * size)) if coordinates == "half_pixel_symmetric" else 0
    return (position + 0.5) / factor - 0.5 + shift


def scales_and_sizes(node: Node) -> tuple[list[float], list[int]]:
    """Returns what a Resize or an Upsample asks for. One of the two is empty."""
    if node.opset < 11:
        return node.setting("scales", 1), []
    # Only a mode that is refused reads the region of interest.
    node.static(1)
    return node.static(2, []), node.static(3, [])


def plan_resize(node: Node, shape: Sequence[int]) -> Iterator[AxisPlan]:
    """Yields a plan for each axis that changes."""
    chosen = {name: node.require(name, *choices) for name, choices in _CHOICES.items()}
    # These apply only to the modes that are refused.
    node.ignore("cubic_coeff_a", "exclude_outside", "extrapolation_value")
    scales, sizes = scales_and_sizes(node)
    for index, axis in enumerate(node.attribute("axes", range(len(shape)))):
        size = shape[axis]
        scale = sizes[index] / size if sizes else scales[index]
        new_size = sizes[index] if sizes else int(np.float32(size) * np.float32(scale))
        coordinates, rounding = chosen["coordinate_transformation_mode"], chosen["nearest_mode"]
        if node.opset < 11:
            # ONNX left both open then, and this is what ONNX Runtime does.
            coordinates, rounding = "asymmetric", "ceil" if scale < 1 else "floor"
        if scale != 1:
            positions = _positions(coordinates, size, new_size, scale)
            if chosen["mode"] == "nearest":
                positions = _ROUNDINGS[rounding](positions)
            yield AxisPlan(axis % len(shape), np.clip(positions, 0, size - 1))

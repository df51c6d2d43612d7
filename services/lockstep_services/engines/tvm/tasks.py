"""Defines the tasks that a tile is chosen for, by the rules or by tuning."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm import kernels
from lockstep_services.engines.tvm.cpu import Cpu, Tile

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Task:
    """Describes a matrix product or a convolution of known shapes."""

    kind: Literal["matmul", "conv", "depthwise"]
    # Images are [batch, pixels, channels]. A convolution's right operand is [kernel × a group's channels, filters].
    left: Shape
    right: Shape
    result: Shape
    window: kernels.Window | None = None

    @property
    def name(self) -> str:
        """Returns the task's name. Tuning records use it too, so it must tell any two tasks apart and never change."""
        text = f"{self.kind} {_text(self.left)} by {_text(self.right)}"
        if window := self.window:
            text += f" on {_text(window.source)} kernel {_text(window.kernel)} stride {_text(window.stride)}"
            text += f" dilation {_text(window.dilation)} padding {_text(window.padding)}"
        return text

    @property
    def sizes(self) -> list[int]:
        """Returns the batch, rows, columns and depth of the product."""
        return [math.prod(self.result[:-2]), *self.result[-2:], self.right[-2]]

    def tiles(self, cpu: Cpu) -> list[Tile]:
        """Returns the candidate tiles. The first is the rules' choice."""
        groups = self.left[-1] * math.prod(self.window.kernel) // self.right[0] if self.window else 1
        columns = self.result[-1] // (groups if self.kind == "conv" else 1)
        tiles = cpu.tiles(self.result[-2], columns, must_divide=groups > 1 or self.kind == "depthwise")
        # Each row costs an address and a branch, so wide tiles come first.
        if self.kind == "depthwise":
            tiles.sort(key=lambda tile: -tile.columns * cpu.vector_width(tile.columns))
        return tiles

    def packed(self, right: Array, tile: Tile) -> Array:
        return kernels.pack_weights(right, tile.columns)

    def compute(self, left: kernels.Tensor, panels: kernels.Tensor, tile: Tile) -> kernels.Tensor:
        if not self.window:
            return kernels.matmul(left, panels, self.result, tile)
        if self.kind == "depthwise":
            return kernels.depthwise(left, panels, self.window, tile)
        return kernels.convolution(left, panels, self.window, self.result[-1], tile)


ChooseTile = Callable[[Task], Tile]


def _text(sizes: Shape) -> str:
    return "x".join(map(str, sizes))

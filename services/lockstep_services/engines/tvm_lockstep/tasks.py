"""Defines the tasks that an algorithm and a tile are chosen for, by the rules or by tuning."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from lockstep_services.engines.tvm.cpu import CACHE_BYTES, Cpu
from lockstep_services.engines.tvm_lockstep.graph.nodes import MOST_TAPS_IN_REGISTERS, Window
from lockstep_services.engines.tvm_lockstep.graph.views import Shape
from lockstep_services.engines.tvm_lockstep.tiling import Tile, tile_costs

# Each of Winograd's algorithms gives a square patch of results with this side.
PATCH_SIZES = {"winograd2": 2, "winograd4": 4}
# Transforming one vector of a patch, in either direction, takes as long as this many multiply-adds.
_TRANSFORM_COSTS = {"winograd2": 70, "winograd4": 240}
# A core reads one weight from memory in the time of this many scalar multiply-adds.
_WEIGHT_COST = 14
_PATCHES_IN_A_BLOCK = (12, 64)
_MOST_SLIDING_RESULTS = 14
# The tuner tries what costs at most this many times the best, by the rules' reckoning.
_MAX_COST_RATIO = 1.6
_BANDS_KB = (0, 16, 64, 256, 4096)
_UNROLLS = (1, 2, 4)


def patch_blocks(patches: int, channels: int, filters: int, tile: Tile, cpu: Cpu, groups: int) -> tuple[int, int]:
    """Returns how many patches a task transforms, and how many tasks share out one group's filters for them."""
    size = 4 * (PATCH_SIZES[tile.algorithm] + 2) ** 2 * channels
    # Each block reads all weights, so many weights call for large blocks.
    budget = tile.band_kb << 10 or min(max(size * filters // 2, CACHE_BYTES // 4), 2 * CACHE_BYTES)
    fewest, most = _PATCHES_IN_A_BLOCK
    blocks = math.ceil(patches / min(max(budget // size, fewest), most))
    if groups >= cpu.threads:
        # Groups divide among the threads, and so few channels keep a short block in the first cache.
        blocks = math.ceil(patches / (2 * tile.rows))
        return math.ceil(patches / blocks), 1
    if blocks == 1 and math.ceil(filters / tile.columns) >= cpu.threads:
        return patches, cpu.threads
    blocks = math.ceil(blocks / cpu.threads) * cpu.threads

    def block_of(count: int) -> int:
        return min(math.ceil(patches / count / tile.rows) * tile.rows, patches)

    def time(block: int) -> float:
        return math.ceil(patches / block / cpu.threads) * (block + 1)

    return min((block_of(blocks + more * cpu.threads) for more in range(3)), key=time), 1


def sliding_tiles(window: Window, channels: int, cpu: Cpu) -> dict[Tile, float]:
    """Returns the cost of each number of neighbouring results that a depthwise convolution or a pooling may take."""
    width, taps, stride = window.result[-1], window.kernel[-1], window.stride[-1]
    held = taps if taps <= MOST_TAPS_IN_REGISTERS else 3
    most = min(width, _MOST_SLIDING_RESULTS, cpu.registers - held - 1)
    return {
        Tile(count, cpu.lanes_within(channels)): math.ceil(width / count)
        * (max(count, 6) * taps + count * stride + 2 * taps + 4)
        for count in range(1, most + 1)
    }


@dataclass(frozen=True)
class Task:
    """Describes a matrix product or a convolution of known shapes."""

    kind: Literal["matmul", "conv", "depthwise"]
    # Images are [batch, pixels, channels]. A convolution's right operand is [kernel × a group's channels, filters].
    left: Shape
    right: Shape
    result: Shape
    window: Window | None = None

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

    @property
    def groups(self) -> int:
        return self.left[-1] * math.prod(self.window.kernel) // self.right[0] if self.window else 1

    def algorithms(self, cpu: Cpu) -> list[str]:
        window = self.window
        fits = window and (window.kernel, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
        depth, filters = self.left[-1] // self.groups, self.result[-1] // self.groups
        # A vector of filters must not reach into the next group.
        is_wide = min(depth, filters) >= max(cpu.lanes, 8) and (self.groups == 1 or not filters % cpu.lanes)
        return ["", *PATCH_SIZES] if fits and is_wide else [""]

    @functools.cache  # noqa: B019 - A worker compiles one model.
    def tiles(self, cpu: Cpu) -> list[Tile]:
        """Returns the candidate tiles. The first is the rules' choice."""
        if self.kind == "depthwise" and self.window:
            costs = sliding_tiles(self.window, self.result[-1], cpu)
        else:
            costs = {tile: cost for name in self.algorithms(cpu) for tile, cost in self._costs(name, cpu).items()}
        limit = _MAX_COST_RATIO * min(costs.values())
        return sorted((tile for tile, cost in costs.items() if cost <= limit), key=costs.__getitem__)

    def variations(self, cpu: Cpu) -> list[Tile]:
        """Returns the tiles that a tuner may try. Every size comes before any other band or unrolling."""
        if self.kind == "depthwise":
            return self.tiles(cpu)
        settings = itertools.product(_BANDS_KB, _UNROLLS, self.tiles(cpu))
        return [replace(tile, band_kb=band_kb, unroll=unroll) for band_kb, unroll, tile in settings]

    def takes(self, tile: Tile, cpu: Cpu) -> bool:
        """Tells whether a kernel can be written for a recorded tile, which the rules may no longer offer."""
        numbers = (tile.rows, 1, 16), (tile.columns, 1, 128), (tile.band_kb, 0, 1 << 16), (tile.unroll, 1, 8)
        is_sound = all(type(number) is int and low <= number <= high for number, low, high in numbers)
        return is_sound and tile.algorithm in self.algorithms(cpu) and self._keeps_groups_apart(tile, cpu)

    def _keeps_groups_apart(self, tile: Tile, cpu: Cpu) -> bool:
        if self.groups == 1 or not tile.algorithm:
            return True
        return not (self.result[-1] // self.groups % tile.columns or tile.columns % cpu.lanes)

    def _costs(self, algorithm: str, cpu: Cpu) -> dict[Tile, float]:
        batch, rows, columns, depth = self.sizes
        rows, columns = rows * batch if len(self.right) == 2 else rows, columns // self.groups
        if not (algorithm and self.window):
            found = tile_costs(cpu, rows, columns).items()
            return {tile: _with_weights(cost * depth, depth * columns, cpu) for tile, cost in found}
        side, channels, costs = PATCH_SIZES[algorithm], self.left[-1] // self.groups, {}
        patches = batch * math.prod(math.ceil(size / side) for size in self.window.result)
        steps = (side + 2) ** 2 * channels
        for tile in (replace(tile, algorithm=algorithm) for tile in tile_costs(cpu, patches, columns)):
            if not self._keeps_groups_apart(tile, cpu):
                continue
            block, shares = patch_blocks(patches, channels, columns, tile, cpu, self.groups)
            blocks = math.ceil(patches / block)
            products = blocks * steps * tile_costs(cpu, block, columns).get(replace(tile, algorithm=""), math.inf)
            transforms = blocks * block * (shares * channels + columns) / cpu.lanes * _TRANSFORM_COSTS[algorithm]
            costs[tile] = transforms + _with_weights(products, steps * columns, cpu)
        return costs


ChooseTile = Callable[[Task], Tile]


def _with_weights(arithmetic: float, weights: int, cpu: Cpu) -> float:
    """Adds the reading of the weights from memory, which overlaps the arithmetic in part."""
    reading = weights * _WEIGHT_COST / cpu.lanes
    return max(arithmetic, reading) + min(arithmetic, reading) / 4


def _text(sizes: Shape) -> str:
    return "x".join(map(str, sizes))

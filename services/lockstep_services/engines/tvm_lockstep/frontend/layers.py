"""Writes products, convolutions and poolings with the graph's own operators. Images come and go channels-first."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.graph.builder import Graph
from lockstep_services.engines.tvm_lockstep.graph.nodes import (
    FEW_ROWS,
    MOST_TAPS_IN_REGISTERS,
    Contraction,
    Node,
    Sliding,
    Window,
)
from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, broadcast_shapes, is_fixed, usual, usual_shape
from lockstep_services.engines.tvm_lockstep.graph.views import Shape, Span
from lockstep_services.engines.tvm_lockstep.tasks import ChooseTile, Task, sliding_tiles
from lockstep_services.engines.tvm_lockstep.tiling import Tile, tile_costs

# An image with no more channels than this is read in the layout that it has.
_FEW_CHANNELS = 4
# The kernel for channels-first images unrolls a window's rows.
_TALLEST_WINDOW = 13
# Filters whose weights are all multiples of 1 ÷ this are taken to be designed, and not learnt.
_FINEST_STEPS = 256
# With few rows, a tile has this many sums. Widening the weights takes the other registers.
_NARROW_SUMS = 4


@dataclass(frozen=True)
class Layers:
    """With a `zero`, a product's left operand holds unsigned codes with that zero point, and its right one int8."""

    graph: Graph
    cpu: Cpu
    choose: ChooseTile
    # With this, a product with constant weights rounds both operands to bfloat16.
    in_bfloat: bool = False
    _rounded: dict[Node, Node] = field(default_factory=dict)

    @property
    def code_type(self) -> str:
        return "int16" if self.cpu.byte_products == "pairs" else "uint8"

    def channels_last(self, x: Node) -> Node:
        return self.graph.permute(x, (0, *range(2, len(x.shape)), 1))

    def channels_first(self, x: Node) -> Node:
        return self.graph.permute(x, (0, len(x.shape) - 1, *range(1, len(x.shape) - 1)))

    def matmul(self, left: Node, right: Node, zero: Node | None = None) -> Node:
        _require_equal(left.shape[-1], right.shape[-2])
        shape = (*broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
        task = Task("matmul", usual_shape(left.shape), usual_shape(right.shape), usual_shape(shape))
        batch_axes = len(shape) - 2
        if math.prod(right.shape[:-2]) == 1 and right.op == "constant":
            right, batch_axes = self.graph.reshape(right, right.shape[-2:]), 0
        left = self.graph.stored(self._narrowed(left, right, left.shape[-1]))
        what = Contraction("matmul", batch_axes if len(right.shape) > 2 else 0, 1, self._tile(task, left))
        return self.graph.new("product", [left, right, *filter(None, [zero])], shape, what)

    def narrow_matmul(self, left: Node, weights: list[Node]) -> Node:
        """`weights` are the codes, the scales and the zero points."""
        _require_equal(left.shape[-1], weights[0].shape[0])
        rows, columns = math.prod(left.shape[:-1]), weights[0].shape[1]
        if is_fixed(rows) and rows <= FEW_ROWS:
            tile = Tile(rows, _NARROW_SUMS // rows * self.cpu.lanes)
        else:
            costs = tile_costs(self.cpu, usual(rows), columns)
            tile = min(costs, key=costs.__getitem__)
        what = Contraction("narrow_matmul", 0, 1, tile)
        return self.graph.new("product", [self.graph.stored(left), *weights], (*left.shape[:-1], columns), what)

    def convolution(self, x: Node, weights: Node, window: Window, zero: Node | None = None) -> Node:
        graph, (batch, channels), (filters, depth) = self.graph, x.shape[:2], weights.shape[:2]
        groups, shape = channels // depth, (batch, *window.result, filters)
        is_depthwise = groups == channels == filters > 1 and len(window.kernel) <= 2
        task = Task(
            "depthwise" if is_depthwise else "conv",
            usual_shape((batch, math.prod(window.source), channels)),
            (math.prod(window.kernel) * depth, filters),
            usual_shape((batch, math.prod(window.result), filters)),
            window.usual,
        )
        weights = graph.permute(weights, (*range(2, len(weights.shape)), 1, 0))
        if is_depthwise and not zero and self._stays_channels_first(x, window):
            return self._sliding_in_planes("sum", x, window, weights)
        if is_depthwise:
            # Sums of so few integers are exact in float32.
            sliding = Sliding("sum", window, self.choose(task), int(zero.attribute.item()) if zero else 0)
            return self._sliding(x, sliding, graph.constant(weights.attribute.astype(np.float32)) if zero else weights)
        may_transform = not zero and weights.op == "constant" and _may_be_transformed(weights.attribute)
        tile, image = self.choose(task) if may_transform else None, self.channels_last(x)
        if not (tile and tile.algorithm):
            image = self._narrowed(image, weights, depth)
        image = graph.stored(image) if image.dtype != "float32" or channels > _FEW_CHANNELS else image
        if tile and tile.algorithm:
            return self.channels_first(graph.new("winograd", [image, weights], shape, (window, tile)))
        left = self._windows(image, window, float(zero.attribute.item()) if zero else 0)
        what = Contraction("conv", int(groups > 1), len(window.kernel) + 1, tile or self._direct_tile(task, image))
        if groups == 1:
            return self.channels_first(graph.new("product", [left, weights, *filter(None, [zero])], shape, what))
        operands = [self._groups_first(left, groups), self._groups_first(weights, groups), *filter(None, [zero])]
        result = graph.new("product", operands, (groups, *shape[:-1], filters // groups), what)
        return self.channels_first(graph.reshape(graph.permute(result, (*range(1, len(shape)), 0, len(shape))), shape))

    def _narrowed(self, x: Node, weights: Node, depth: int) -> Node:
        """Rounds a left operand to bfloat16. With an odd depth, a word would take in a value that may be NaN."""
        if not self.in_bfloat or x.dtype != "float32" or weights.op != "constant" or depth % 2:
            return x
        if x not in self._rounded:
            self._rounded[x] = self.graph.apply("to_bfloat", x, dtype="uint16")
        return self._rounded[x]

    def transposed_convolution(self, x: Node, weights: Array, window: Window) -> Node:
        """Runs one small convolution for each place within a stride, and interleaves their results."""
        graph, rank, filters = self.graph, len(window.kernel), weights.shape[1]
        taps = tuple(math.ceil(size / stride) for size, stride in zip(window.kernel, window.stride, strict=True))
        firsts = [before // stride for before, stride in zip(window.padding, window.stride, strict=False)]
        wanted = [range(b, b + size) for b, size in zip(window.padding, window.result, strict=False)]
        counts = tuple(one[-1] // s + 1 - first for one, s, first in zip(wanted, window.stride, firsts, strict=True))
        before = [count - 1 - first for count, first in zip(taps, firsts, strict=True)]
        after = [first + count - size for first, count, size in zip(firsts, counts, window.source, strict=True)]
        image = graph.stored(self.channels_last(x))
        for axis, size in enumerate(window.source):
            image = graph.slice(image, axis + 1, Span(cut := max(-before[axis], 0), size + min(after[axis], 0) - cut))
        padding = tuple(max(one, 0) for one in (*before, *after))
        small = Window(image.shape[1:-1], counts, taps, (1,) * rank, (1,) * rank, padding)

        spare = [(0, count * s - size) for count, s, size in zip(taps, window.stride, window.kernel, strict=True)]
        split = np.pad(weights, [(0, 0), (0, 0), *spare]).reshape(*weights.shape[:2], *_pairs(taps, window.stride))
        tap_axes = tuple(range(2, 2 + 2 * rank, 2))
        right = np.flip(split, tap_axes).transpose(*(axis + 1 for axis in tap_axes), *tap_axes, 0, 1)
        costs = tile_costs(self.cpu, usual(x.shape[0]) * math.prod(counts), filters)
        what = Contraction("conv_transpose", rank, rank + 1, min(costs, key=costs.__getitem__))
        operands = self._windows(image, small, 0), graph.constant(right)
        result = graph.new("product", operands, (*window.stride, x.shape[0], *counts, filters), what)

        result = graph.permute(result, (rank, *_pairs(range(rank + 1, 2 * rank + 1), range(rank)), 2 * rank + 1))
        result = graph.reshape(result, (x.shape[0], *np.multiply(counts, window.stride).tolist(), filters))
        for axis, (one, stride) in enumerate(zip(wanted, window.stride, strict=True)):
            result = graph.slice(result, axis + 1, Span(one.start % stride, len(one)))
        return self.channels_first(result)

    def pooling(self, kind: str, x: Node, window: Window) -> Node:
        if self._stays_channels_first(x, window):
            return self._sliding_in_planes(kind, x, window, None)
        costs = sliding_tiles(window.usual, x.shape[1], self.cpu)
        return self._sliding(x, Sliding(kind, window, min(costs, key=costs.__getitem__)), None)

    def _stays_channels_first(self, x: Node, window: Window) -> bool:
        """Tells whether an image comes row-major and is wide enough, so that a transpose would not pay."""
        is_plane = len(window.kernel) == 2 and is_fixed(*window.source)
        is_wide = is_plane and window.result[1] >= self.cpu.lanes and window.stride[1] <= 2
        return x.op == "opaque" and x.dtype == "float32" and is_wide and window.kernel[0] <= _TALLEST_WINDOW

    def _sliding_in_planes(self, kind: str, x: Node, window: Window, weights: Node | None) -> Node:
        operands = [x, self.graph.reshape(weights, (*window.kernel, x.shape[1]))] if weights else [x]
        what = Sliding(kind, window, Tile(1, 1), is_channels_first=True)
        return self.graph.new("sliding", operands, (*x.shape[:2], *window.result), what)

    def _sliding(self, x: Node, what: Sliding, weights: Node | None) -> Node:
        graph, window, (batch, channels) = self.graph, what.window, x.shape[:2]
        if len(window.kernel) == 1:
            lists = (window.source, window.result, window.kernel, window.stride, window.dilation)
            padding = (0, window.padding[0], 0, window.padding[1])
            what = replace(what, window=Window(*((1, *one) for one in lists), padding))  # type: ignore[call-arg]
        image = graph.reshape(graph.stored(self.channels_last(x)), (batch, *what.window.source, channels))
        if not is_fixed(what.window.source[1]) or what.window.kernel[1] > MOST_TAPS_IN_REGISTERS:
            image, what = self._padded_in_width(image, what)
        operands = [image, graph.reshape(weights, (*what.window.kernel, channels))] if weights else [image]
        result = graph.new("sliding", operands, (batch, *what.window.result, channels), what)
        return self.channels_first(graph.reshape(result, (batch, *window.result, channels)))

    def _padded_in_width(self, image: Node, what: Sliding) -> tuple[Node, Sliding]:
        """The kernel leaves out the taps in the padding only where it knows the width, and unrolls the taps."""
        window, (top, left, bottom, right) = what.window, what.window.padding
        # A pooling that rounds its size up reaches a little further.
        right += window.stride[1] - 1 if what.kind == "max" else 0
        filler = -math.inf if what.kind == "max" else float(what.zero)
        image = self.graph.pad(image, [(0, 0), (0, 0), (left, right), (0, 0)], filler)
        return image, replace(what, window=replace(window, source=image.shape[1:3], padding=(top, 0, bottom, 0)))

    def _windows(self, image: Node, window: Window, filler: float) -> Node:
        rank = len(window.kernel)
        widths = [(0, 0), *zip(window.padding[:rank], window.padding[rank:], strict=True), (0, 0)]
        return self.graph.windows(self.graph.pad(image, widths, filler), window)

    def _groups_first(self, x: Node, groups: int) -> Node:
        split, last = self.graph.reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups)), len(x.shape)
        return self.graph.permute(split, (last - 1, *range(last - 1), last))

    def _tile(self, task: Task, left: Node) -> Tile:
        return self._direct_tile(task, left) if left.dtype in ("uint8", "int16") else self.choose(task)

    def _direct_tile(self, task: Task, left: Node) -> Tile:
        batch, rows, columns, _ = task.sizes
        # Without VNNI, each step needs a register for its products.
        cpu = replace(self.cpu, registers=self.cpu.registers - (left.dtype == "int16"))
        costs = tile_costs(cpu, rows * batch if len(task.right) == 2 else rows, columns // task.groups)
        return min(costs, key=costs.__getitem__)


def _require_equal(depth: Extent, other: Extent) -> None:
    if depth != other:
        raise ValueError(f"the depths of a product, {depth} and {other}, are not known to be equal")


def _may_be_transformed(weights: Array) -> bool:
    """Winograd's method would spread an infinite weight, and round the exact sums of a filter that counts."""
    steps = weights.astype(np.float32, copy=False) * _FINEST_STEPS
    return bool(np.isfinite(steps).all() and (steps != np.round(steps)).any())


def _pairs(first: "Shape | range", second: "Shape | range") -> Shape:
    return tuple(one for pair in zip(first, second, strict=True) for one in pair)

"""Defines the graph's operators."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, usual_shape
from lockstep_services.engines.tvm_lockstep.graph.views import Shape, View
from lockstep_services.engines.tvm_lockstep.tiling import Tile

# A move only rearranges its input, so it needs no kernel.
MOVES = frozenset(["permute", "reshape", "slice", "broadcast", "windows"])
# The inputs of a join are written straight into its result.
JOINS = frozenset(["concat", "pad"])
# An anchor has a kernel of its own, which also applies the pointwise operators that follow it.
ANCHORS = frozenset(["product", "winograd", "sliding", "lookup"])
# A reduction keeps its axes, with size 1. Its attribute lists them, and so does that of `softmax`.
REDUCTIONS = frozenset(["reduce_sum", "reduce_max", "reduce_min"])
# A `size` is one number that is known at run time, such as the count in a mean. Only pointwise operators take it.
NUMBERS = frozenset(["constant", "size"])
# TVM computes an opaque operator in its own way, from row-major tensors.
_OTHERS = MOVES | JOINS | ANCHORS | REDUCTIONS | NUMBERS | {"softmax", "opaque"}
# Up to this many rows meet narrow weights in registers. More rows share a widened panel in the cache.
FEW_ROWS = 2
# The kernel of a sliding window loops over the taps of one that is wider than this.
MOST_TAPS_IN_REGISTERS = 11


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Stands for an operator and its result. Arithmetic is in float32, whatever type a result is stored in."""

    op: str
    inputs: tuple["Node", ...]
    shape: Shape
    attribute: Any
    dtype: str
    # Inputs have lower numbers than their users.
    number: int

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}"

    @property
    def size(self) -> Extent:
        return math.prod(self.shape)

    @property
    def is_pointwise(self) -> bool:
        return self.op not in _OTHERS


@dataclass(frozen=True)
class Contraction:
    """Describes a product of [*batch, *rows, *depth] and [*batch, *depth, columns]. The batch broadcasts.

    The codes of an integer product are followed by their zero point. The kind `narrow_matmul` has codes on the right,
    followed by the scales and the zero points of their blocks, each [blocks, columns].
    """

    kind: str
    batch_axes: int
    depth_axes: int
    tile: Tile


@dataclass(frozen=True)
class Window:
    """Describes the geometry of a convolution or a pooling, with one entry for each spatial axis."""

    source: Shape
    result: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    # The padding before each axis comes first, and then that after each.
    padding: Shape

    @property
    def usual(self) -> "Window":
        return replace(self, source=usual_shape(self.source), result=usual_shape(self.result))

    def over(self, image: View) -> View:
        """Views a padded image, [batch, *pixels, channels], as [batch, *result, *kernel, channels]."""
        batch, *pixels, channels = image.strides
        steps = (a * b for factors in (self.stride, self.dilation) for a, b in zip(pixels, factors, strict=True))
        shape = (image.shape[0], *self.result, *self.kernel, image.shape[-1])
        return replace(image, shape=shape, strides=(batch, *steps, channels))


@dataclass(frozen=True)
class Sliding:
    """Describes a depthwise convolution, or a pooling by `max` or `sum`, over two axes."""

    kind: str
    window: Window
    tile: Tile
    # This is taken off each value of the image, which may hold integer codes.
    zero: int = 0
    is_channels_first: bool = False


def moved(node: Node, source: View) -> View | None:
    """Returns a move's result as a view on its input, or None if that needs a copy."""
    if node.op == "permute":
        return source.permuted(node.attribute)
    if node.op == "slice":
        return source.sliced(*node.attribute)
    if node.op == "windows":
        window: Window = node.attribute
        return window.over(source)
    return source.broadcast(node.shape) if node.op == "broadcast" else source.reshaped(node.shape)


def users_of(results: Iterable[Node]) -> dict[Node, list[Node]]:
    """Returns every node that the results need, each with its users. All are in the order of their numbers."""
    found, waiting = set(), list(results)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.inputs
    ordered, users = sorted(found, key=lambda node: node.number), defaultdict(list)
    for node in ordered:
        for source in dict.fromkeys(node.inputs):
            users[source].append(node)
    return {node: users[node] for node in ordered}

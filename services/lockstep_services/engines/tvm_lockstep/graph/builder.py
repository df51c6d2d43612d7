"""Builds a graph in which transposes and reshapes come as late as they can.

A convolution computes channels-last and is followed by a transpose. Each later operator is applied before that
transpose, so the next convolution's own transpose cancels it, and one layout runs through the whole model.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm_lockstep.graph.nodes import ANCHORS, Node, Window
from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, Size, broadcast_shapes, is_fixed
from lockstep_services.engines.tvm_lockstep.graph.views import Shape, Span, Storage, View, inverse

Operand = Node | float | Size

# NumPy rounds these exactly as a kernel does.
_FOLDED: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "negative", "sqrt")},
    "copy": np.asarray,
}


class Graph:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._known: dict[Hashable, Node] = {}
        # These are the results of anchors, and what pointwise operators make of them.
        self._epilogues: set[Node] = set()

    def new(self, op: str, inputs: Sequence[Node], shape: Shape, attribute: Any = None, dtype: str = "float32") -> Node:
        node = Node(op, tuple(inputs), tuple(shape), attribute, dtype, next(self._numbers))
        if op in ANCHORS or (node.is_pointwise and self._epilogues.intersection(inputs)):
            self._epilogues.add(node)
        return node

    def _shared(self, op: str, inputs: Sequence[Node], shape: Sequence[Extent], attribute: Hashable = None) -> Node:
        """Returns a node of its input's type, which is made only once."""
        if (key := (op, tuple(inputs), tuple(shape), attribute)) not in self._known:
            self._known[key] = self.new(op, inputs, tuple(shape), attribute, inputs[0].dtype)
        return self._known[key]

    def constant(self, values: Array | float | Size) -> Node:
        if isinstance(values, Size):
            return self.new("size", (), (), values)
        array = values if isinstance(values, np.ndarray) else np.array(values, np.float32)
        return self.new("constant", (), array.shape, array, array.dtype.name)

    def again(self, x: Node) -> Node:
        """Returns a new node for a dequantization, so that each user does that for itself and none is stored."""
        if x.op == "permute":
            return self.permute(self.again(x.inputs[0]), x.attribute)
        return self.new(x.op, x.inputs, x.shape) if x.op == "dequantize" else x

    def permute(self, x: Node, axes: Sequence[int]) -> Node:
        if x.op == "constant":
            return self.constant(x.attribute.transpose(axes))
        if x.op == "size":
            return x
        if x.op == "permute":
            x, axes = x.inputs[0], [x.attribute[axis] for axis in axes]
        return x if list(axes) == sorted(axes) else self._shared("permute", [x], [x.shape[a] for a in axes], (*axes,))

    def reshape(self, x: Node, shape: Sequence[Extent]) -> Node:
        if (shape := tuple(shape)) == x.shape:
            return x
        if x.op == "constant":
            return self.constant(x.attribute.reshape(shape))
        if x.op == "size":
            return self.new("size", (), shape, x.attribute)
        if x.op == "reshape":
            return self.reshape(x.inputs[0], shape)
        if x.op == "permute":
            view = View.row_major(Storage(x.inputs[0].shape)).permuted(x.attribute).reshaped(shape)
            if view and view.is_whole:
                return self.reshape(x.inputs[0], shape)
            if view:
                return self.permute(self.reshape(x.inputs[0], view.permuted(view.order).shape), inverse(view.order))
        return self._shared("reshape", [x], shape)

    def slice(self, x: Node, axis: int, taken: Span) -> Node:
        if taken == Span(0, x.shape[axis]):
            return x
        if x.op == "constant" and is_fixed(taken.start, taken.count):
            return self.constant(np.take(x.attribute, range(taken.start, taken.stop, taken.step), axis))
        if x.op == "permute":
            return self.permute(self.slice(x.inputs[0], x.attribute[axis], taken), x.attribute)
        return self._shared("slice", [x], (*x.shape[:axis], taken.count, *x.shape[axis + 1 :]), (axis, taken))

    def broadcast(self, x: Node, shape: Shape) -> Node:
        if x.op == "constant" and is_fixed(*shape):
            return self.constant(np.broadcast_to(x.attribute, shape))
        return x if x.shape == shape else self._shared("broadcast", [x], shape)

    def windows(self, image: Node, window: Window) -> Node:
        return self._shared("windows", [image], window.over(View.row_major(Storage(image.shape))).shape, window)

    def stored(self, x: Node) -> Node:
        """Returns the same values, whose last axis is the innermost in memory."""
        is_in_place = x.op != "permute" or x.attribute[-1] == len(x.shape) - 1
        return x if is_in_place else self._shared("copy", [x], x.shape)

    def pad(self, x: Node, widths: Sequence[tuple[int, int]], value: float) -> Node:
        if not np.any(widths):
            return x
        if x.op == "permute":
            return self.permute(self.pad(x.inputs[0], [widths[a] for a in inverse(x.attribute)], value), x.attribute)
        shape = [before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)]
        return self._shared("pad", [x], shape, (tuple(before for before, _ in widths), value))

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        if leader := next((part for part in parts if part.op == "permute"), None):
            sources = [self.permute(part, inverse(leader.attribute)) for part in parts]
            return self.permute(self._concat(sources, leader.attribute[axis]), leader.attribute)
        return self._concat(parts, axis)

    def _concat(self, parts: Sequence[Node], axis: int) -> Node:
        def shape_of(pieces: Sequence[Node]) -> Shape:
            return (*pieces[0].shape[:axis], sum(one.shape[axis] for one in pieces), *pieces[0].shape[axis + 1 :])

        if all(part.op == "constant" for part in parts):
            return self.constant(np.concatenate([part.attribute for part in parts], axis))
        merged: list[Node] = []
        for part in parts:
            merged[-1:] = self._rejoined(merged[-1], part, axis) if merged else [part]
            # A densely connected block extends one tensor again and again.
            if earlier := self._known.get(("concat", tuple(merged), shape_of(merged), axis)):
                merged = [earlier]
        return merged[0] if len(merged) == 1 else self._shared("concat", merged, shape_of(merged), axis)

    def _rejoined(self, first: Node, second: Node, axis: int) -> list[Node]:
        """Returns two neighbouring slices of one tensor as one, and any other two nodes as they are."""
        if first.op == second.op == "slice" and first.inputs == second.inputs:
            (one_axis, one), (other_axis, other) = first.attribute, second.attribute
            if one_axis == other_axis == axis and one.step == other.step == 1 and one.stop == other.start:
                return [self.slice(first.inputs[0], axis, Span(one.start, one.count + other.count))]
        return [first, second]

    def along(self, op: str, x: Node, axes: Sequence[int]) -> Node:
        """Returns a reduction or a softmax."""
        if x.op == "permute":
            return self.permute(self.along(op, x.inputs[0], [x.attribute[axis] for axis in axes]), x.attribute)
        # Before opset 13, a softmax flattens its input, which would part it from the products around it.
        if (
            (op, x.op) == ("softmax", "reshape")
            and list(axes) == [len(x.shape) - 1]
            and x.shape[-1:] == x.inputs[0].shape[-1:]
        ):
            return self.reshape(self.along(op, x.inputs[0], [len(x.inputs[0].shape) - 1]), x.shape)
        shape = tuple(1 if axis in axes and op != "softmax" else size for axis, size in enumerate(x.shape))
        return self.new(op, [x], shape, tuple(sorted(axes)))

    def apply(self, op: str, *operands: Operand, dtype: str = "float32") -> Node:
        """Returns a pointwise operator, whose operands broadcast."""
        nodes = [one if isinstance(one, Node) else self.constant(one) for one in operands]
        if op in _FOLDED and all(node.op == "constant" and node.dtype == dtype for node in nodes):
            with np.errstate(all="ignore"):
                return self.constant(np.asarray(_FOLDED[op](*(node.attribute for node in nodes))))
        shape = broadcast_shapes(*(node.shape for node in nodes))
        nodes = [self.reshape(node, (1,) * (len(shape) - len(node.shape)) + node.shape) for node in nodes]
        whole = [node for node in nodes if node.shape == shape]
        # The latest operand is the one whose kernel could apply this operator.
        for leader in sorted(whole, key=lambda node: -_source(node).number):
            if leader.op == "permute":
                sources = [self.permute(node, inverse(leader.attribute)) for node in nodes]
                return self.permute(self._before_reshape(op, sources, dtype), leader.attribute)
            if _source(leader) in self._epilogues:
                break
        return self._before_reshape(op, nodes, dtype)

    def _before_reshape(self, op: str, nodes: list[Node], dtype: str) -> Node:
        """Applies an operator before a reshape of an anchor's result, if the other operands can take that shape."""
        shape = broadcast_shapes(*(node.shape for node in nodes))
        leader = max(nodes, key=lambda node: (node.shape == shape, _source(node).number))
        if leader.op == "reshape" and leader.shape == shape and _source(leader) in self._epilogues:
            sources = [self._reshaped_like(node, leader) for node in nodes]
            if all(sources):
                return self.reshape(self.apply(op, *filter(None, sources), dtype=dtype), shape)
        return self.new(op, nodes, shape, dtype=dtype)

    def _reshaped_like(self, x: Node, reshape: Node) -> Node | None:
        target = reshape.inputs[0].shape
        if x.size == 1 or x.shape == reshape.shape:
            return self.reshape(x, () if x.size == 1 and x.shape != reshape.shape else target)
        view = View.of(x.attribute).broadcast(reshape.shape).reshaped(target) if x.op == "constant" else None
        if not view or any(stride and not is_fixed(size) for size, stride in zip(target, view.strides, strict=True)):
            return None
        once = tuple(size if stride else 1 for size, stride in zip(target, view.strides, strict=True))
        return self.constant(replace(view, shape=once).numpy())


def _source(node: Node) -> Node:
    while node.op in ("permute", "reshape"):
        node = node.inputs[0]
    return node

"""Rules for operators that move elements, or make tensors from sizes."""

import math

import numpy as np

from lockstep._fuzz.draft import Draft, rule
from lockstep._fuzz.rules.elementwise import ANY_AXIS, output_type, scalar
from lockstep._fuzz.values import draw_values

_FAR = 2**31 - 1


def divisors(number: int) -> list[int]:
    return [one for one in range(1, number + 1) if not number % one] or [1]


def divisor(node: Draft, number: int) -> int:
    return node.pick(*divisors(number))


def _new_values(node: Draft, shape: list[int]) -> None:
    dtype = node.graph.dtype(node.schema.outputs[0].dtypes)
    node.tensor_attribute("value", draw_values(node.random, shape, dtype, "plain"))


@rule("Constant", has_operand=False)
def _constant(node: Draft) -> None:
    if node.has("value_ints") and node.sometimes():
        forms = ("value_int", 3), ("value_ints", [2, -1, 0]), ("value_float", 0.5), ("value_floats", [1.5, -2.0])
        node.set(*node.pick(*forms))
    else:
        _new_values(node, node.graph.shape(node.integer(0, 3)))


@rule("ConstantOfShape", has_operand=False)
def _constant_of_shape(node: Draft) -> None:
    node.set("input", node.graph.shape(node.integer(0, 3)))
    if node.chance(0.7):
        _new_values(node, [1])


@rule("Range", has_operand=False)
def _range(node: Draft) -> None:
    start, delta = node.integer(-4, 4), node.pick(1, 1, 2, 3, -1, -2)
    for name, value in {
        "start": start,
        "limit": start + delta * node.integer(-1, 9) + node.pick(0, 1),
        "delta": delta,
    }.items():
        node.set(name, value / 2 if node.dtype(name).startswith("float") else value)


@rule("EyeLike", 2)
def _eye(node: Draft) -> None:
    node.maybe("k", node.integer(-3, 3))
    node.maybe("dtype", output_type(node))


@rule("Shape")
def _shape(node: Draft) -> None:
    for name in ("start", "end"):
        node.maybe(name, node.integer(-node.rank - 1, node.rank + 1))


@rule("Reshape")
def _reshape(node: Draft) -> None:
    sizes, rest = [], node.x.size
    kept = node.integer(0, node.rank - 1) if node.x.size else node.rank
    for axis in range(kept + node.integer(0, 2) * bool(rest)):
        sizes.append(node.shape[axis] if axis < kept else divisor(node, rest))
        rest //= sizes[-1] or 1
    sizes += [rest] if rest > 1 or (rest and node.chance(0.5)) else []
    if kept and not node.get("allowzero") and node.chance(0.3):
        sizes[node.integer(0, kept - 1)] = 0
    if sizes and node.x.size and node.chance(0.5):
        sizes[node.integer(0, len(sizes) - 1)] = -1
    node.set("shape", sizes)


@rule("Flatten", *ANY_AXIS)
def _flatten(node: Draft) -> None:
    node.maybe("axis", node.rank, share=0.15)


@rule("Transpose", *ANY_AXIS)
def _transpose(node: Draft) -> None:
    if node.chance(0.9):
        node.set("perm", node.random.permutation(node.rank))


@rule("Squeeze", *ANY_AXIS)
def _squeeze(node: Draft) -> None:
    ones = [node.signed(axis, node.rank) for axis, size in enumerate(node.shape) if size == 1]
    if node.chance(0.85):
        node.set("axes", node.random.permutation(ones or [0])[: node.integer(1, len(ones))])


@rule("Unsqueeze", 0, 1, 2, 3, 4)
def _unsqueeze(node: Draft) -> None:
    rank = node.rank + node.pick(1, 1, 2)
    node.set("axes", [node.signed(int(axis), rank) for axis in node.random.permutation(rank)[node.rank :]])


@rule("Expand")
def _expand(node: Draft) -> None:
    node.set("shape", node.broadcast(node.shape))


@rule("Tile", *ANY_AXIS)
def _tile(node: Draft) -> None:
    node.set("repeats", [0 if node.graph.awkward_chance(0.02) else node.pick(1, 1, 2, 3) for _ in node.shape])


@rule("Concat", *ANY_AXIS)
def _concat(node: Draft) -> None:
    for index in range(1, node.pick(1, 2, 2, 2, 3, 4)):
        shape = node.shape
        shape[node.get("axis")] = (
            0 if node.graph.awkward_chance(0.05) else node.pick(shape[node.get("axis")], node.graph.size())
        )
        node.operand(index, shape)


@rule("Split", *ANY_AXIS)
def _split(node: Draft) -> None:
    size, node.outputs = node.shape[node.get("axis")], node.pick(1, 2, 2, 2, 3, 4)
    if node.chance(0.6):
        cuts = sorted(node.integer(node.graph.awkward_chance(0.9), size - 1) for _ in range(node.outputs - 1))
        node.outputs = len(node.set("split", np.diff([0, *cuts, size])))
    elif node.has("num_outputs") and math.ceil(size / node.outputs) * (node.outputs - 1) < size:
        node.outputs = node.set("num_outputs", node.outputs)
    elif node.has("num_outputs"):
        node.outputs = node.set("num_outputs", 1)
    else:
        node.outputs = min(divisor(node, size), size if size <= 4 else 1) or 1


@rule("Slice", *ANY_AXIS)
def _slice(node: Draft) -> None:
    axes = node.maybe("axes", node.axes(), range(node.integer(1, node.rank)), share=0.8)
    steps = node.maybe("steps", [node.pick(1, 1, 2, 3, -1, -1, -2) for _ in axes], [1] * len(axes))
    bounds = []
    for size, step in zip((node.shape[axis] for axis in axes), steps, strict=True):
        low = node.integer(0, size - 1)
        high = node.integer(low + (not node.graph.awkward_chance(0.05)), size)
        far = node.pick(size + 3, _FAR, _FAR if node.dtype("starts") == "int32" else 2**63 - 1)
        if step > 0:
            bounds.append((node.pick(low, low - size), node.pick(high, far, high - size or far)))
        else:
            bounds.append((node.pick(high - 1, -1, far), node.pick(low - 1 - size, -far)))
    node.set("starts", [start for start, _ in bounds])
    node.set("ends", [end for _, end in bounds])


@rule("Pad", *ANY_AXIS)
def _pad(node: Draft) -> None:
    mode = node.maybe("mode", node.pick("reflect", "edge", *["wrap"] * (node.graph.opset >= 19)), "constant", share=0.6)
    axes = node.maybe("axes", node.axes(), range(node.rank), share=0.3)
    least = -1 if mode == "constant" and node.sometimes(0.2) else 0
    most = [3 if mode in ("constant", "edge") else min(node.shape[axis] - 1, 3) for axis in axes]
    node.set("pads", [node.pick(0, node.integer(least, one)) for one in most * 2])
    if mode == "constant":
        node.maybe("value", 1.5)
        node.maybe("constant_value", scalar(node, "constant_value"))


@rule("CenterCropPad", *ANY_AXIS)
def _center_crop(node: Draft) -> None:
    node.set("shape", [node.graph.size() for _ in node.maybe("axes", node.axes(), node.shape)])


@rule("DepthToSpace", 4)
def _depth_to_space(node: Draft) -> None:
    node.set("blocksize", node.pick(*(size for size in (1, 2, 2, 2, 3, 3, 4) if not node.shape[1] % size**2)))
    node.maybe("mode", "CRD")


@rule("SpaceToDepth", 4, is_image=True)
def _space_to_depth(node: Draft) -> None:
    node.set("blocksize", math.gcd(*node.shape[2:]))
    node.maybe("mode", "CRD")


@rule("Trilu", 2, 2, 3, 4)
def _triangle(node: Draft) -> None:
    node.maybe("k", node.integer(-6, 6))

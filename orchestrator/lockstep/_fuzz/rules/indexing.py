"""Rules for operators that take or give indices."""

from collections.abc import Sequence

import numpy as np

from lockstep._fuzz.draft import Draft, rule
from lockstep._fuzz.rules.elementwise import ANY_AXIS
from lockstep_proto._tensors import Array


def _indices(node: Draft, size: int | Sequence[int], shape: Sequence[int]) -> Array:
    return np.asarray(node.random.integers(node.signed(0, np.array(size)), np.maximum(size, 1), shape))


def _few(node: Draft, least_rank: int = 0) -> list[int]:
    return [node.integer(1, 4) for _ in range(node.integer(least_rank, 2))]


def _set_indices(node: Draft, name: str, indices: Array) -> None:
    node.set(name, indices, fed_share=0.4)


def _reduction(node: Draft) -> str:
    names = ("add", "mul", "max", "min")[: 4 if node.graph.opset >= 18 else 2]
    return str(node.maybe("reduction", node.pick(*names), ""))


@rule("Gather", *ANY_AXIS)
def _gather(node: Draft) -> None:
    _set_indices(node, "indices", _indices(node, node.shape[node.get("axis")], _few(node)))


@rule("GatherElements ScatterElements", *ANY_AXIS)
def _elements(node: Draft) -> None:
    axis = node.get("axis")
    shape, size = [node.pick(size, size, node.integer(1, size)) for size in node.shape], node.shape[axis]
    if node.has("updates") and not _reduction(node):
        distinct = node.random.random([*shape[:axis], size, *shape[axis:][1:]]).argsort(axis)
        _set_indices(node, "indices", node.signed(distinct.take(range(shape[axis]), axis), size))
    else:
        shape[axis] = node.graph.size()
        _set_indices(node, "indices", _indices(node, size, shape))
    node.operand("updates", shape)


@rule("GatherND", *ANY_AXIS)
def _gather_slices(node: Draft) -> None:
    batch = node.maybe("batch_dims", node.integer(0, min(node.rank - 1, 2)), 0)
    sizes = node.shape[batch : node.integer(batch + 1, node.rank)]
    _set_indices(node, "indices", _indices(node, sizes, [*node.shape[:batch], *_few(node), len(sizes)]))


@rule("ScatterND", *ANY_AXIS)
def _scatter_slices(node: Draft) -> None:
    sizes, shape = node.shape[: node.integer(1, node.rank)], _few(node)
    places = node.random.choice(int(np.prod(sizes)), shape, replace=bool(_reduction(node)))
    _set_indices(node, "indices", node.signed(np.stack(np.unravel_index(places, sizes), -1), np.array(sizes)))
    node.operand("updates", [*shape, *node.shape[len(sizes) :]])


@rule("TensorScatter", 3, 4)
def _scatter_into_cache(node: Draft) -> None:
    shape, axis = node.shape, node.get("axis")
    shape[axis] = node.integer(1, shape[axis])
    node.operand("update", shape)
    node.maybe("mode", "circular")
    node.maybe("write_indices", node.random.integers(0, node.shape[axis] - shape[axis] + 1, shape[0]))


@rule("OneHot", has_operand=False)
def _one_hot(node: Draft) -> None:
    depth, shape = node.graph.size(), _few(node, 1)
    node.bind("indices", node.pick("int64", "int64", "int32"))
    node.bind("depth", "int64")
    node.set("indices", _indices(node, depth + node.pick(0, 0, 2), shape), fed_share=0.9)
    node.set("depth", node.pick(depth, depth, [depth]))
    node.set("values", node.pick([0, 1], [2, 5]))
    node.maybe("axis", node.axis(len(shape) + 1))


@rule("TopK", *ANY_AXIS)
def _top(node: Draft) -> None:
    count = node.integer(1, node.shape[node.get("axis")])
    node.set("k", count if "k" in node.schema.attributes else [count])


@rule("Compress", *ANY_AXIS)
def _compress(node: Draft) -> None:
    size = node.x.size if node.get("axis") is None else node.shape[node.get("axis")]
    node.operand("condition", [node.pick(size, size, node.integer(1, size))])


@rule("NonZero Unique", *ANY_AXIS)
def _found_in_the_data(_: Draft) -> None:
    pass


@rule("ReverseSequence", 2, 3, 4)
def _reverse(node: Draft) -> None:
    time = node.set("time_axis", node.pick(0, 1))
    batch = node.set("batch_axis", 1 - time)
    _set_indices(node, "sequence_lens", node.random.integers(1, node.shape[time] + 1, node.shape[batch]))


@rule("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", 2, 2, 3, 4)
def _loss(node: Draft) -> None:
    batch, classes, *others = node.shape
    _set_indices(node, node.schema.inputs[1].name, node.random.integers(0, classes, [batch, *others]))
    if node.sometimes():
        node.operand(2, [classes], "positive")
    node.maybe("reduction", node.pick("none", "sum"))
    node.maybe("ignore_index", node.integer(0, classes - 1))


@rule("NonMaxSuppression", has_operand=False)
def _suppression(node: Draft) -> None:
    batch, count = node.pick(1, 1, 2), node.integer(1, 12)
    corners, sides = (node.random.uniform(0.5, high, (batch, count, 2)) for high in (4, 3))
    node.set(
        "boxes", np.concatenate([corners, sides if node.get("center_point_box") else corners + sides], -1), fed_share=1
    )
    node.set("scores", node.random.random((batch, node.pick(1, 2), count)), fed_share=1)
    node.set("max_output_boxes_per_class", [node.integer(1, 8)])
    node.set("iou_threshold", [node.pick(0.2, 0.5)])
    node.maybe("score_threshold", [0.3])

"""Divides a graph into regions, each of which becomes one kernel and stores one tensor."""

import heapq
from dataclasses import dataclass

from lockstep_services.engines.tvm_lockstep.graph.nodes import ANCHORS, NUMBERS, REDUCTIONS, Node
from lockstep_services.engines.tvm_lockstep.graph.views import Shape

Users = dict[Node, list[Node]]
# These are the shape that is reduced, and the axes.
Statistic = tuple[Shape, Shape]

# This bounds the size of a kernel's code.
_MOST_NODES = 48


@dataclass
class Region:
    # The last node is the one that is stored.
    nodes: list[Node]
    # The kernel's loops cover this shape.
    shape: Shape
    anchor: Node | None = None
    reduced: Shape | None = None
    # In attention, this region computes the anchor's left operand, a few rows at a time.
    scores: "Region | None" = None


def _epilogue(anchor: Node, users: Users, taken: dict[Node, Region]) -> list[Node]:
    """Returns an anchor with the most pointwise operators after it of which only the last is used elsewhere."""
    members, best, waiting = [anchor], 1, [(user.number, user) for user in users[anchor]]
    while waiting and len(members) < _MOST_NODES:
        _, node = heapq.heappop(waiting)
        if not node.is_pointwise or node.shape != anchor.shape or node in taken:
            break
        members.append(node)
        best = best if waiting else len(members)
        for entry in {(user.number, user) for user in users[node]} - set(waiting):
            heapq.heappush(waiting, entry)
    return members[:best]


def _statistics(users: Users) -> dict[Node, Statistic]:
    """Finds the reductions, and what is computed from those of one kind and from constants."""
    found: dict[Node, Statistic] = {}
    for node in users:
        if node.op in REDUCTIONS:
            found[node] = (node.inputs[0].shape, node.attribute)
        elif node.is_pointwise:
            kinds = {(found.get(one), one.shape) for one in node.inputs if one.op not in NUMBERS}
            if len(kinds) == 1 and (kind := kinds.pop())[0] and kind[1] == node.shape:
                found[node] = kind[0]
    return found


def _join(node: Node, region: Region, statistic: Statistic | None) -> bool:
    """Adds a node to the region of its users, if that computes each element only once in each pass."""
    shape, axes = statistic or (node.shape, node.attribute if node.op == "softmax" else None)
    if shape != region.shape or len(region.nodes) >= _MOST_NODES:
        return False
    if region.anchor and (axes is not None or node in region.anchor.inputs):
        return False
    if axes is not None and region.reduced not in (None, axes):
        return False
    region.reduced = region.reduced if axes is None else axes
    region.nodes.insert(0, node)
    return True


def _attend(region: Region, regions: dict[Node, Region], users: Users) -> None:
    """Takes the softmax and the product before a product into its region, so that the scores are never stored."""
    if not (region.anchor and _is_plain_product(region.anchor)):
        return
    weights, values = region.anchor.inputs
    if not (middle := regions.get(weights)) or users[weights] != [region.anchor] or weights is values:
        return
    if not weights.shape == middle.shape == (*region.shape[:-1], middle.shape[-1]):
        return
    for source in (one for node in middle.nodes for one in node.inputs if middle.reduced == (len(middle.shape) - 1,)):
        first = regions.get(source)
        is_private = first and not first.scores and first.shape == middle.shape and {*users[source]} <= {*middle.nodes}
        if is_private and first and first.anchor and _is_plain_product(first.anchor):
            region.scores = Region([*first.nodes, *middle.nodes], middle.shape, first.anchor, middle.reduced)
            del regions[weights], regions[source]
            return


def _is_plain_product(node: Node) -> bool:
    """Tells whether both operands are float32 matrices that are known only at run time."""
    is_computed = all(one.op != "constant" and one.dtype == "float32" for one in node.inputs)
    return node.op == "product" and node.attribute.kind == "matmul" and is_computed


def fuse(users: Users) -> dict[Node, Region]:
    """Returns the regions, by the node that each stores."""
    owners: dict[Node, Region] = {}
    for anchor in (node for node in reversed(users) if node.op in ANCHORS):
        region = Region(_epilogue(anchor, users, owners), anchor.shape, anchor)
        owners |= dict.fromkeys(region.nodes, region)
    statistics = _statistics(users)
    for node in reversed(users):
        if node in owners or not (node.is_pointwise or node.op in REDUCTIONS or node.op == "softmax"):
            continue
        first, *others = (owners.get(user) for user in users[node])
        if first and all(other is first for other in others) and _join(node, first, statistics.get(node)):
            owners[node] = first
        else:
            owners[node] = Region([], statistics[node][0] if node in statistics else node.shape)
            _join(node, owners[node], statistics.get(node))
    regions = {region.nodes[-1]: region for region in owners.values()}
    for node in users:
        if node in regions:
            regions[node].nodes.sort(key=lambda one: one.number)
            _attend(regions[node], regions, users)
    return regions

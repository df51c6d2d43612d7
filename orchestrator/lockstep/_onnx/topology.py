"""Describes how a graph's nodes are connected. A node is known by its position in the file."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import onnx

from lockstep._onnx.graph import names_read


class Topology:
    def __init__(self, graph: onnx.GraphProto, random: Collection[str], *, with_dead_ends: bool) -> None:
        """Indexes the graph. `with_dead_ends` counts nodes that lead to no output, which an engine can still refuse."""
        self.nodes = graph.node
        self.reads = [names_read(node) for node in graph.node]
        self.maker = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
        self.outputs = {value.name for value in graph.output}
        if with_dead_ends:
            used = self.outputs.union(*self.reads)
            ends = (node for node in graph.node if node.op_type != "Constant" and not used.intersection(node.output))
            self.outputs.update(name for node in ends for name in node.output if name)
        everything = self._sorted(graph, self.ancestors(self.outputs))
        # A Constant is a weight written as a node, and goes wherever it is read.
        self.order = [i for i in everything if self.nodes[i].op_type != "Constant" or self.is_output(i)]
        self.place = {index: place for place, index in enumerate(everything)}
        self.readers: dict[str, list[int]] = defaultdict(list)
        # These tensors do not depend on the inputs' values, so engines work them out as they compile.
        self.static = {tensor.name for tensor in graph.initializer} | {s.values.name for s in graph.sparse_initializer}
        for index in everything:
            node = self.nodes[index]
            for name in self.reads[index]:
                self.readers[name].append(index)
            if node.op_type in ("Shape", "Size") or self.static.issuperset(self.reads[index]):
                self.static.update(name for name in node.output if name not in random)

    def is_output(self, index: int) -> bool:
        return not self.outputs.isdisjoint(self.nodes[index].output)

    def is_watched(self, tensor: str) -> bool:
        """Says whether a tensor is compared. Not every engine can return a static one, so its successors stand in."""
        return tensor not in self.static or tensor in self.outputs

    def made_by(self, nodes: Collection[int]) -> list[str]:
        """Returns the tensors that the nodes make, except optional outputs that nothing reads."""
        names = (name for index in sorted(nodes, key=self.place.__getitem__) for name in self.nodes[index].output)
        return [name for name in names if name in self.outputs or self.readers.get(name)]

    def leaving(self, nodes: Collection[int]) -> list[str]:
        """Returns what the rest of the model needs of the nodes. Only that is output, so they can still be fused."""
        inside = set(nodes)
        return [t for t in self.made_by(inside) if t in self.outputs or not inside.issuperset(self.readers[t])]

    def ancestors(self, tensors: Collection[str], is_followed: Callable[[str], bool] = lambda _: True) -> set[int]:
        """Returns the nodes that lead to these tensors. The search ends at a tensor that is not followed."""
        found = set[int]()
        pending = list(tensors)
        while pending:
            name = pending.pop()
            index = self.maker.get(name)
            if index is not None and index not in found and is_followed(name):
                found.add(index)
                pending += self.reads[index]
        return found

    def around(self, start: int, among: Sequence[int]) -> list[int]:
        """Returns all of `among`, the nearest to `start` first, and of those its ancestors first."""
        left = set(among) - {start}
        upstream = self.ancestors(self.reads[start], lambda name: self.maker[name] in left)
        found, ring = [start], {start}
        while ring:
            tensors = {name for index in ring for name in (*self.reads[index], *self.nodes[index].output)}
            ring = {self.maker[name] for name in tensors if name in self.maker}
            ring |= {index for name in tensors - self.static for index in self.readers[name]}
            ring &= left
            left -= ring
            found += sorted(ring, key=lambda index: (index not in upstream, -self.place[index]))
        return found + sorted(left, key=lambda index: -self.place[index])

    def _sorted(self, graph: onnx.GraphProto, nodes: Collection[int]) -> list[int]:
        """Returns the nodes in the file's order, unless that is no order in which they can run."""
        if all(self.maker.get(name, -1) < index for index in nodes for name in self.reads[index]):
            return sorted(nodes)
        from lockstep._onnx.editing import sorted_positions

        return [index for index in sorted_positions(graph) if index in nodes]

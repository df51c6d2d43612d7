"""Groups a graph's nodes into layers, each a main operator with the pointwise ones that engines fuse into it."""

import heapq
from collections.abc import Callable, Container, Iterator, Sequence

import onnx

from lockstep._onnx.inference import Inferred
from lockstep._onnx.work import POINTWISE, VIEWS

QUANTIZERS = frozenset(["QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"])
# No engine fuses more nodes than TVM, whose limit this is. It also keeps the grouping linear in the graph's size.
_MOST_FUSED = 256


def _is_light(node: onnx.NodeProto) -> bool:
    """Says whether a node may be part of a norm that the model spells out."""
    return node.op_type in POINTWISE or node.op_type.startswith("Reduce")


class _Grouper:
    def __init__(self, inferred: Inferred, can_cut: Callable[[str], bool]) -> None:
        self._inferred, self._topology, self._can_cut = inferred, inferred.topology, can_cut
        # These nodes are in a layer already, or go along with each layer that reads them.
        self._placed: set[int] = set()

    def layers(self) -> Iterator[list[str]]:
        topology = self._topology
        for index in topology.order:
            if index in self._placed or not topology.static.isdisjoint(topology.nodes[index].output):
                continue
            nodes = [index] if self._goes_along(index) else self._closed_part(self._grown(index))
            self._placed.update(nodes)
            outputs = self._leaving(nodes)
            if not self._goes_along(index) and outputs and all(map(self._can_cut, outputs)):
                yield outputs

    def _goes_along(self, index: int) -> bool:
        """Says whether a node is no work of its own: a view, or what quantizes the operand of another."""
        topology, node = self._topology, self._topology.nodes[index]
        makers = [topology.nodes[topology.maker[name]] for name in self._varying(index) if name in topology.maker]
        is_scale = (
            node.op_type == "Mul" and bool(makers) and {one.op_type for one in makers} == {"DynamicQuantizeLinear"}
        )
        return node.op_type in QUANTIZERS or node.op_type in VIEWS or is_scale

    def _varying(self, index: int) -> list[str]:
        return [name for name in self._topology.reads[index] if name not in self._topology.static]

    def _readers(self, tensor: str) -> list[int]:
        """Returns the nodes that read a tensor's values, and not only its shape."""
        topology = self._topology
        return [index for index in topology.readers[tensor] if topology.static.isdisjoint(topology.nodes[index].output)]

    def _leaving(self, nodes: Sequence[int]) -> list[str]:
        made, inside = self._topology.made_by(nodes), set(nodes)
        return [name for name in made if name in self._topology.outputs or not inside.issuperset(self._readers(name))]

    def _is_ready(self, tensor: str, inside: Container[int]) -> bool:
        maker = self._topology.maker.get(tensor)
        return maker is None or maker in self._placed or maker in inside or self._is_only_passed_on(maker)

    def _is_only_passed_on(self, index: int) -> bool:
        """Says whether nothing but nodes that go along lie between a node and the layers so far."""
        topology = self._topology
        pending = [index]
        while pending:
            if not self._goes_along(index := pending.pop()):
                return False
            makers = (topology.maker.get(name) for name in self._varying(index))
            pending += [maker for maker in makers if maker is not None and maker not in self._placed]
        return True

    def _grown(self, first: int) -> list[int]:
        """Returns a node with all that could be fused into it, in the order in which they run."""
        topology = self._topology
        size = self._inferred.size
        main = topology.nodes[first]
        inside: dict[int, None] = {}

        def joins(index: int) -> bool:
            node = topology.nodes[index]
            # A kernel's epilogue sees each of its results once, so it cannot broadcast them.
            is_epilogue = node.op_type in POINTWISE and size(node.output[0]) in map(size, main.output)
            fits = _is_light(node) if _is_light(main) else is_epilogue
            return fits and all(self._is_ready(name, inside) for name in self._varying(index))

        # A node's makers come before it, so each is looked at once.
        pending = [(topology.place[first], first)]
        while pending and len(inside) < _MOST_FUSED:
            _, index = heapq.heappop(pending)
            if index not in inside and (index == first or joins(index)):
                inside[index] = None
                for reader in (reader for name in topology.made_by([index]) for reader in self._readers(name)):
                    heapq.heappush(pending, (topology.place[reader], reader))
        return [*inside]

    def _closed_part(self, nodes: Sequence[int]) -> Sequence[int]:
        """Returns the longest start of the nodes that has one result, since a fused kernel keeps no other."""
        topology = self._topology
        # These are the results so far, each with its readers that are still outside.
        results: dict[str, set[int]] = {}
        longest = 1
        for count, index in enumerate(nodes, 1):
            results |= {name: set(self._readers(name)) for name in topology.made_by([index])}
            for name in results.keys() & {*topology.reads[index], *topology.nodes[index].output}:
                results[name].discard(index)
                if not results[name] and name not in topology.outputs:
                    del results[name]
            # A view at the end would only tell this layer apart from its repeats.
            if len(results) == 1 and topology.nodes[index].op_type not in VIEWS:
                longest = count
        return nodes[:longest]


def layer_outputs(inferred: Inferred, can_cut: Callable[[str], bool]) -> list[list[str]]:
    """Returns the outputs of each layer, in the order in which they run.

    A layer whose output cannot be cut at is left out, and so becomes part of the layers that read it.
    """
    return list(_Grouper(inferred, can_cut).layers())

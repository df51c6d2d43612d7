"""Groups a graph's nodes into layers, each a main operator with the pointwise ones that engines fuse into it."""

from collections.abc import Callable, Iterator, Sequence

import onnx

from lockstep._onnx.inference import Inferred
from lockstep._onnx.work import VIEWS

POINTWISE = VIEWS | {
    "Abs", "Add", "And", "BatchNormalization", "Cast", "CastLike", "Ceil", "Celu", "Clip", "Cos", "Div", "Elu", "Equal",
    "Erf", "Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "IsInf", "IsNaN",
    "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish", "Mul", "Neg", "Not", "Or", "Pow", "PRelu",
    "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Sub", "Sum",
    "Swish", "Tanh", "ThresholdedRelu", "Where", "Xor",
}  # fmt: skip
QUANTIZERS = frozenset(["QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"])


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

    def _is_ready(self, tensor: str, nodes: Sequence[int]) -> bool:
        maker = self._topology.maker.get(tensor)
        if maker is None or maker in self._placed or maker in nodes:
            return True
        return self._goes_along(maker) and all(self._is_ready(name, ()) for name in self._varying(maker))

    def _grown(self, first: int) -> list[int]:
        """Returns a node with all that could be fused into it, in the order in which they run."""
        topology, size, nodes = self._topology, self._inferred.size, [first]
        main = topology.nodes[first]

        def joins(index: int) -> bool:
            node = topology.nodes[index]
            # A kernel's epilogue sees each of its results once, so it cannot broadcast them.
            is_epilogue = node.op_type in POINTWISE and size(node.output[0]) in map(size, main.output)
            fits = _is_light(node) if _is_light(main) else is_epilogue
            return fits and index not in nodes and all(self._is_ready(name, nodes) for name in self._varying(index))

        while joining := [i for name in topology.made_by(nodes) for i in self._readers(name) if joins(i)]:
            nodes.append(min(joining, key=topology.place.__getitem__))
        return nodes

    def _closed_part(self, nodes: Sequence[int]) -> Sequence[int]:
        """Returns the longest start of the nodes that has one result, since a fused kernel keeps no other."""
        # A view at the end would only tell this layer apart from its repeats.
        starts = (
            nodes[:n] for n in range(len(nodes), 1, -1) if self._topology.nodes[nodes[n - 1]].op_type not in VIEWS
        )
        return next((start for start in starts if len(self._leaving(start)) == 1), nodes[:1])


def layer_outputs(inferred: Inferred, can_cut: Callable[[str], bool]) -> list[list[str]]:
    """Returns the outputs of each layer, in the order in which they run.

    A layer whose output cannot be cut at is left out, and so becomes part of the layers that read it.
    """
    return list(_Grouper(inferred, can_cut).layers())

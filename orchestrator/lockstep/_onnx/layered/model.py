"""Opens a model as a row of layers, and makes the copy of it that also outputs the tensors between them."""

import copy
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.errors import BackendFailure
from lockstep._onnx.graph import Graph, all_nodes, nested, without_functions
from lockstep._onnx.inference import Inferred
from lockstep._onnx.layered.boundaries import boundaries, can_show, is_product
from lockstep._onnx.layered.gain import GAIN, add_gain
from lockstep._onnx.model import Model
from lockstep._onnx.structure import detach
from lockstep._onnx.topology import Topology

_WEIGHTS = "lockstep-weights.data"
# A tensor whose size depends on the data is taken to have this many elements.
_UNKNOWN_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Layer:
    """Describes the nodes that compute one boundary from the boundaries before it."""

    tensor: str
    # These are positions in the graph, in the order in which they run.
    nodes: tuple[int, ...]
    sources: tuple[str, ...]


class LayeredModel:
    """Keeps the large weights in a file in `folder`, which all copies share, so that none of them takes memory."""

    def __init__(self, model: Model, shapes: Mapping[str, Sequence[int]], ends: Collection[str], folder: Path) -> None:
        """`ends` names further tensors at which a layer is to end."""
        self.model, self._folder = model, folder
        if any(
            isinstance(name, bytes) for node in all_nodes(model.graph.skimmed) for name in (node.name, *node.output)
        ):
            raise BackendFailure("unsupported", "the model has a name that is not UTF-8")
        main = model.files[0]
        with main.path.open("rb") as file, (folder / _WEIGHTS).open("wb") as data:
            light = detach(file, main.path.stat().st_size, data, _WEIGHTS)
            self._has_weights = data.tell() > 0
        self.proto = without_functions(onnx.load_model_from_string(light))
        # These are the inputs of the norms, times the gain.
        self.scaled = add_gain(Graph(self.proto))
        self._shapes = {**shapes, **({GAIN: (1,)} if self.scaled else {})}
        self.graph = Graph(self.proto).fixed(self._shapes)
        self.topology = Topology(self.graph.proto, self.graph.random_tensors, with_dead_ends=False)
        # The gain is an input, but no more data than a weight is.
        self.topology.static |= {name for x in self.scaled for name in self.graph.makers[x].input[1:]}
        self.boundaries = boundaries(self.graph, self.topology, [*model.outputs, *ends, *self.scaled])

    def layers(self, cuts: Collection[str]) -> dict[str, Layer]:
        """Returns the layers that cutting at these tensors gives, keyed by their ends, in the model's order."""
        cuts = {*cuts}
        return {name: self._layer(name, cuts) for name in self.topology.made_by(self.topology.order) if name in cuts}

    def _layer(self, tensor: str, cuts: Collection[str]) -> Layer:
        topology = self.topology
        nodes = topology.ancestors([tensor], lambda name: name == tensor or name not in cuts)
        ordered = sorted(nodes, key=topology.place.__getitem__)
        sources = dict.fromkeys(name for index in ordered for name in topology.reads[index] if name in cuts)
        return Layer(tensor, tuple(ordered), tuple(sources))

    def is_random(self, layer: Layer) -> bool:
        return any(map(self.graph.draws, nested([self.topology.nodes[index] for index in layer.nodes])))

    def is_inner(self, name: str) -> bool:
        """Says whether the model computes this tensor from its inputs, and a service can send it."""
        return name in self.topology.maker and name not in self.topology.static and can_show(self.graph, name)

    def tensors_in(self, layer: Layer) -> list[str]:
        return [name for name in self.topology.made_by(layer.nodes) if self.is_inner(name)]

    def main_node(self, layer: Layer) -> onnx.NodeProto:
        """Returns the layer's last product, or else its last node that is the model's own."""
        nodes = [self.topology.nodes[index] for index in reversed(layer.nodes)]
        own = [node for node in nodes if node.output[0] not in self.scaled and self.is_inner(node.output[0])]
        return next(filter(is_product, own), (own or nodes)[0])

    @functools.cached_property
    def _inferred(self) -> Inferred:
        return Inferred(Graph(self.proto), self._shapes)

    def _bytes(self, name: str) -> int:
        """Counts four bytes for each element, since that is how the check holds it."""
        sizes = [size for size in self.graph.dimensions(name) if isinstance(size, int)]
        if sizes and len(sizes) == len(self.graph.dimensions(name)):
            return 4 * math.prod(sizes)
        return 4 * (self._inferred.size(name) or _UNKNOWN_ELEMENTS)

    def bytes_of(self, layers: Iterable[Layer]) -> int:
        return sum(map(self._bytes, {name for layer in layers for name in (layer.tensor, *layer.sources)}))

    def parts(self, layers: Iterable[Layer], most_bytes: int) -> Iterator[list[Layer]]:
        """Yields runs of layers whose tensors are within the limit together. A larger layer comes alone."""
        part, sizes = list[Layer](), dict[str, int]()
        for layer in layers:
            own = {name: self._bytes(name) for name in (layer.tensor, *layer.sources)}
            if part and sum((sizes | own).values()) > most_bytes:
                yield part
                part, sizes = [], {}
            part.append(layer)
            sizes |= own
        if part:
            yield part

    @functools.cached_property
    def _weights(self) -> list[ArtifactFile]:
        return [self.model.files[0].neighbour(self._folder / _WEIGHTS)] if self._has_weights else []

    def saved(self, proto: onnx.ModelProto) -> list[ArtifactFile]:
        """Saves a model that uses these weights, and returns its files. The next call overwrites it."""
        (path := self._folder / "copy.onnx").write_bytes(proto.SerializeToString())
        return [ArtifactFile.of(path, self.model.files[0].name), *self._weights, *self.model.files[1:]]

    def exposing(self, tensors: Sequence[str]) -> Artifact:
        """Returns the copy that has these tensors as further outputs."""
        proto = copy.deepcopy(self.proto)
        outputs = {value.name for value in proto.graph.output}
        proto.graph.output.extend(
            self.graph.declaration(name) for name in dict.fromkeys(tensors) if name not in outputs
        )
        return replace(self.model.onnx, files=[*self.saved(proto), *self.model.extra_files])

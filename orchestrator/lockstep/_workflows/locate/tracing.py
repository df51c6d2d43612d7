"""Gets every tensor of a model from one backend.

Making every tensor an output switches fusion off, so a survey gives values and hints, and never the verdict.
"""

import math
from collections.abc import Iterator, Sequence

from lockstep._check.compare import Comparison
from lockstep._engines.backends import Backend
from lockstep._workflows.locate.extraction import Subgraph
from lockstep._workflows.locate.subgraph_runner import SubgraphRunner
from lockstep_proto._tensors import Array, Tensors

# An engine holds all of its outputs at once.
_MOST_ELEMENTS = 1 << 28


def _stretches(lab: SubgraphRunner, nodes: Sequence[int]) -> Iterator[Sequence[int]]:
    """Yields runs of nodes whose outputs fit in memory together. An unknown size counts as an average one."""
    graph, wiring = lab.cutter.graph, lab.cutter.wiring
    shapes = {name: graph.dimensions(name) for name in wiring.made_by(nodes)}
    known = {name: math.prod(map(int, dims)) for name, dims in shapes.items() if all(type(d) is int for d in dims)}
    typical, start, total = sum(known.values()) / max(len(known), 1), 0, 0.0
    for position, index in enumerate(nodes):
        size = sum(known.get(name, typical) for name in wiring.made_by([index]))
        if total + size > _MOST_ELEMENTS and position > start:
            yield nodes[start:position]
            start, total = position, 0
        total += size
    yield nodes[start:]


def trace(lab: SubgraphRunner, backend: Backend, nodes: Sequence[int], inputs: Tensors) -> Tensors | None:
    """Returns the inputs and what the nodes make of them, or None if the backend cannot give that."""
    cutter, values = lab.cutter, dict(inputs)

    def is_plain(name: str) -> bool:
        return cutter.wiring.is_watched(name) and cutter.graph.is_typed(name)

    for stretch in _stretches(lab, nodes):
        everything = [name for name in cutter.wiring.made_by(stretch) if cutter.can_return(name)]
        attempts = dict.fromkeys([tuple(everything), tuple(filter(is_plain, everything))])
        for outputs in filter(None, attempts):
            with lab.specimen(cutter.piece(stretch, outputs, values), values) as specimen:
                if results := lab.attempt(backend, specimen):
                    values |= results[0]
                    break
        else:
            if everything:
                return None
    return values


def _watched(lab: SubgraphRunner, nodes: Sequence[int], values: Tensors) -> list[str]:
    return [name for name in lab.cutter.wiring.made_by(nodes) if name in values and lab.cutter.wiring.is_watched(name)]


def carried_errors(lab: SubgraphRunner, backend: Backend, values: Tensors) -> dict[str, Comparison]:
    """Returns each tensor's error as the backend goes through the model by itself."""
    wiring, found = lab.cutter.wiring, dict[str, Comparison]()
    own = {name: array for name, array in values.items() if name not in wiring.maker or not wiring.is_watched(name)}
    for stretch in _stretches(lab, wiring.order):
        if outputs := _watched(lab, stretch, values):
            with lab.specimen(lab.cutter.piece(stretch, outputs, own), {**values, **own}) as specimen:
                if not (results := lab.attempt(backend, specimen)):
                    break
                own |= results[0]
                found |= lab.compare(specimen, results[0], values, values)
    return found


def apart(lab: SubgraphRunner, nodes: Sequence[int], values: Tensors) -> Subgraph:
    outputs = _watched(lab, nodes, values)
    makers = dict.fromkeys(lab.cutter.wiring.maker[name] for name in outputs)
    return Subgraph(tuple(makers), tuple(outputs), is_apart=True)


def own_errors(
    lab: SubgraphRunner, backend: Backend, nodes: Sequence[int], values: Tensors
) -> tuple[dict[str, Comparison], Tensors]:
    """Returns each tensor's error when the node that makes it reads `values`, and the tensors themselves."""
    found, tensors = dict[str, Comparison](), dict[str, Array]()
    for stretch in _stretches(lab, nodes):
        if (piece := apart(lab, stretch, values)).outputs:
            with lab.specimen(piece, values) as specimen:
                for outputs in lab.attempt(backend, specimen):
                    found |= lab.compare(specimen, outputs, values, values)
                    tensors |= outputs
    return found, tensors

"""Gets every tensor of a model from one backend.

Making every tensor an output switches fusion off, so a trace gives values and hints, and never the verdict.
"""

import math
from collections.abc import Iterator, Sequence

from lockstep._check.compare import Comparison
from lockstep._engines.backends import Backend
from lockstep._onnx.extraction import Subgraph
from lockstep._workflows.locate.subgraph_runner import SubgraphRunner
from lockstep_proto._tensors import Array, Tensors

# An engine holds all of its outputs at once.
_MOST_ELEMENTS = 1 << 28


def _chunks(runner: SubgraphRunner, nodes: Sequence[int]) -> Iterator[Sequence[int]]:
    """Yields runs of nodes whose outputs fit in memory together. An unknown size counts as an average one."""
    graph, topology = runner.extractor.graph, runner.topology
    shapes = {name: graph.dimensions(name) for name in topology.made_by(nodes)}
    known = {name: math.prod(map(int, dims)) for name, dims in shapes.items() if all(type(d) is int for d in dims)}
    typical, start, total = sum(known.values()) / max(len(known), 1), 0, 0.0
    for position, index in enumerate(nodes):
        size = sum(known.get(name, typical) for name in topology.made_by([index]))
        if total + size > _MOST_ELEMENTS and position > start:
            yield nodes[start:position]
            start, total = position, 0
        total += size
    yield nodes[start:]


def trace(runner: SubgraphRunner, backend: Backend, nodes: Sequence[int], inputs: Tensors) -> Tensors | None:
    """Returns the inputs and what the nodes make of them, or None if the backend cannot give that."""
    extractor, values = runner.extractor, dict(inputs)

    def is_plain(name: str) -> bool:
        return runner.topology.is_watched(name) and extractor.graph.is_typed(name)

    for chunk in _chunks(runner, nodes):
        everything = [name for name in runner.topology.made_by(chunk) if extractor.can_return(name)]
        attempts = dict.fromkeys([tuple(everything), tuple(filter(is_plain, everything))])
        for outputs in filter(None, attempts):
            with runner.model_of(extractor.subgraph(chunk, outputs, values), values) as model:
                if results := runner.attempt(backend, model):
                    values |= results
                    break
        else:
            if everything:
                return None
    return values


def _watched(runner: SubgraphRunner, nodes: Sequence[int], values: Tensors) -> list[str]:
    return [name for name in runner.topology.made_by(nodes) if name in values and runner.topology.is_watched(name)]


def carried_errors(runner: SubgraphRunner, backend: Backend, values: Tensors) -> dict[str, Comparison]:
    """Returns each tensor's error as the backend goes through the model by itself."""
    topology = runner.topology
    found: dict[str, Comparison] = {}
    own = {name: array for name, array in values.items() if name not in topology.maker or not topology.is_watched(name)}
    for chunk in _chunks(runner, topology.order):
        if outputs := _watched(runner, chunk, values):
            with runner.model_of(runner.extractor.subgraph(chunk, outputs, own), {**values, **own}) as model:
                if not (results := runner.attempt(backend, model)):
                    break
                own |= results
                found |= runner.compare(model, results, values, values, with_noise=False)
    return found


def isolated(runner: SubgraphRunner, nodes: Sequence[int], values: Tensors) -> Subgraph:
    outputs = _watched(runner, nodes, values)
    makers = dict.fromkeys(runner.topology.maker[name] for name in outputs)
    return Subgraph(tuple(makers), tuple(outputs), is_isolated=True)


def own_errors(
    runner: SubgraphRunner, backend: Backend, nodes: Sequence[int], values: Tensors
) -> tuple[dict[str, Comparison], Tensors]:
    """Returns each tensor's error when the node that makes it reads `values`, and the tensors themselves."""
    found, tensors = dict[str, Comparison](), dict[str, Array]()
    for chunk in _chunks(runner, nodes):
        if (subgraph := isolated(runner, chunk, values)).outputs:
            with runner.model_of(subgraph, values) as model:
                if outputs := runner.attempt(backend, model):
                    found |= runner.compare(model, outputs, values, values, with_noise=False)
                    tensors |= outputs
    return found, tensors

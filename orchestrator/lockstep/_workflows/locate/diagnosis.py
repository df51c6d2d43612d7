"""Works out why two backends differ on a few nodes."""

from collections.abc import Collection

import numpy as np

from lockstep._engines.backends import Backend
from lockstep._schema.report import Cause
from lockstep._workflows.locate import rounding, tracing
from lockstep._workflows.locate.extraction import Subgraph
from lockstep._workflows.locate.subgraph_runner import SubgraphModel, SubgraphRunner, differing
from lockstep_proto._tensors import Tensors


def _runs(
    runner: SubgraphRunner, backend: Backend, model: SubgraphModel, perturbations: rounding.Perturbations | None
) -> list[Tensors]:
    """Runs the model as it is, then on perturbed inputs, which an operator may refuse, as Resize does for scales."""
    perturbed = runner.attempt(backend, model, perturbations.applied_to(model.inputs)) if perturbations else []
    return perturbed or runner.attempt(backend, model)


def harmless(
    runner: SubgraphRunner, backend: Backend, names: Collection[str], found: Tensors, values: Tensors
) -> set[str]:
    """Names those of `found` that `backend` gives too when their nodes run alone, or would but for sums that cancel."""
    topology = runner.extractor.topology
    subgraph = tracing.isolated(runner, [topology.maker[name] for name in names], values)
    if not subgraph.outputs:
        return set()
    sums = {name for name in names if rounding.sums(topology.nodes[topology.maker[name]])}
    perturbations = rounding.Perturbations.for_nodes(runner, [])
    with runner.model_of(subgraph, values) as model:
        if not (runs := _runs(runner, backend, model, perturbations if sums else None)):
            return set()
        rest = {
            n: perturbations.less_rounding(found[n], [run[n] for run in runs]) if n in sums else found[n] for n in names
        }
        comparisons = runner.compare(model, rest, runs[0], values)
    limit = rounding.most_for_one_node(runner)
    return {name for name, one in comparisons.items() if not one.difference and (one.rel_rms or 0) <= limit}


def _step_by_step(
    runner: SubgraphRunner, subgraph: Subgraph, other: Backend, suspects_values: Tensors
) -> tuple[Cause, int | None]:
    """Blames the first of the suspect's steps that the other backend does not repeat to within rounding, if any."""
    topology, limit = runner.extractor.topology, rounding.most_for_one_node(runner)
    steps, repeated = tracing.own_errors(runner, other, subgraph.nodes, suspects_values)
    beyond = [name for name, one in steps.items() if one.difference or (one.rel_rms or 0) > limit]
    sums = [name for name in beyond if rounding.sums(topology.nodes[topology.maker[name]])]
    excused = harmless(runner, other, sums, suspects_values, suspects_values)
    if faulty := [name for name in beyond if name not in excused]:
        return "group", topology.maker[faulty[0]]
    if {topology.maker[name] for name in steps} != set(subgraph.nodes):
        return "group", None
    for name, array in repeated.items():
        if array.dtype == np.int64 and not np.array_equal(array, suspects_values[name]):
            return "ties", topology.maker[name]
    return "rounding", None


def diagnose(
    runner: SubgraphRunner, subgraph: Subgraph, values: Tensors, suspect: Backend, other: Backend, found: Tensors
) -> tuple[Cause, int | None] | None:
    """Returns the cause and the node of a group that it lies in, or None if `other` gives `found` after all."""
    nodes = [runner.extractor.topology.nodes[index] for index in subgraph.nodes]
    perturbations = rounding.Perturbations.for_nodes(runner, nodes)
    with runner.model_of(subgraph, values) as model:
        runs = _runs(runner, other, model, perturbations if len(nodes) > 1 or rounding.sums(nodes[0]) else None)
        if not runs or not (names := differing(runner.compare(model, found, runs[0], values))):
            return None
        rest = {name: perturbations.less_rounding(found[name], [run[name] for run in runs]) for name in names}
        is_explained = not differing(runner.compare(model, rest, runs[0], values))
    if len(nodes) == 1:
        return "rounding" if is_explained else "operator", None
    inner = [name for name in runner.extractor.topology.made_by(subgraph.nodes) if name in values]
    with runner.model_of(Subgraph(subgraph.nodes, tuple(inner)), values) as model:
        if not (exposed := runner.attempt(suspect, model)):
            return "rounding" if is_explained else "group", None
        if not differing(runner.compare(model, exposed[0], {name: runs[0][name] for name in names}, values)):
            return "rounding" if is_explained else "fusion", None
    return _step_by_step(runner, subgraph, other, {**values, **exposed[0]})

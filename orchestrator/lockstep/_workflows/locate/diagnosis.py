"""Works out why two backends differ on a few nodes."""

from collections.abc import Collection

import numpy as np

from lockstep._engines.backends import Backend
from lockstep._schema.report import Cause
from lockstep._workflows.locate import rounding
from lockstep._workflows.locate import tracing as survey
from lockstep._workflows.locate.extraction import Subgraph
from lockstep._workflows.locate.subgraph_runner import SubgraphModel, SubgraphRunner, differing
from lockstep_proto._tensors import Tensors


def _runs(
    lab: SubgraphRunner, backend: Backend, specimen: SubgraphModel, nudges: rounding.Perturbations | None
) -> list[Tensors]:
    """Runs the model as it is, then on perturbed inputs, which an operator may refuse, as Resize does for scales."""
    nudged = lab.attempt(backend, specimen, nudges.applied_to(specimen.inputs)) if nudges else []
    return nudged or lab.attempt(backend, specimen)


def harmless(
    lab: SubgraphRunner, backend: Backend, names: Collection[str], found: Tensors, values: Tensors
) -> set[str]:
    """Names those of `found` that `backend` gives too when their nodes run alone, or would but for sums that cancel."""
    wiring = lab.cutter.wiring
    piece = survey.apart(lab, [wiring.maker[name] for name in names], values)
    if not piece.outputs:
        return set()
    sums = {name for name in names if rounding.sums(wiring.nodes[wiring.maker[name]])}
    nudges = rounding.Perturbations.for_nodes(lab, [])
    with lab.specimen(piece, values) as specimen:
        if not (runs := _runs(lab, backend, specimen, nudges if sums else None)):
            return set()
        rest = {n: nudges.less_rounding(found[n], [run[n] for run in runs]) if n in sums else found[n] for n in names}
        comparisons = lab.compare(specimen, rest, runs[0], values)
    limit = rounding.most_for_one_node(lab)
    return {name for name, one in comparisons.items() if not one.difference and (one.rel_rms or 0) <= limit}


def _step_by_step(
    lab: SubgraphRunner, piece: Subgraph, other: Backend, suspects_values: Tensors
) -> tuple[Cause, int | None]:
    """Blames the first of the suspect's steps that the other backend does not repeat to within rounding, if any."""
    wiring, limit = lab.cutter.wiring, rounding.most_for_one_node(lab)
    steps, repeated = survey.own_errors(lab, other, piece.nodes, suspects_values)
    beyond = [name for name, one in steps.items() if one.difference or (one.rel_rms or 0) > limit]
    sums = [name for name in beyond if rounding.sums(wiring.nodes[wiring.maker[name]])]
    excused = harmless(lab, other, sums, suspects_values, suspects_values)
    if faulty := [name for name in beyond if name not in excused]:
        return "group", wiring.maker[faulty[0]]
    if {wiring.maker[name] for name in steps} != set(piece.nodes):
        return "group", None
    for name, array in repeated.items():
        if array.dtype == np.int64 and not np.array_equal(array, suspects_values[name]):
            return "ties", wiring.maker[name]
    return "rounding", None


def diagnose(
    lab: SubgraphRunner, piece: Subgraph, values: Tensors, suspect: Backend, other: Backend, found: Tensors
) -> tuple[Cause, int | None] | None:
    """Returns the cause and the node of a group that it lies in, or None if `other` gives `found` after all."""
    nodes = [lab.cutter.wiring.nodes[index] for index in piece.nodes]
    nudges = rounding.Perturbations.for_nodes(lab, nodes)
    with lab.specimen(piece, values) as specimen:
        runs = _runs(lab, other, specimen, nudges if len(nodes) > 1 or rounding.sums(nodes[0]) else None)
        if not runs or not (names := differing(lab.compare(specimen, found, runs[0], values))):
            return None
        rest = {name: nudges.less_rounding(found[name], [run[name] for run in runs]) for name in names}
        is_explained = not differing(lab.compare(specimen, rest, runs[0], values))
    if len(nodes) == 1:
        return "rounding" if is_explained else "operator", None
    inner = [name for name in lab.cutter.wiring.made_by(piece.nodes) if name in values]
    with lab.specimen(Subgraph(piece.nodes, tuple(inner)), values) as specimen:
        if not (exposed := lab.attempt(suspect, specimen)):
            return "rounding" if is_explained else "group", None
        if not differing(lab.compare(specimen, exposed[0], {name: runs[0][name] for name in names}, values)):
            return "rounding" if is_explained else "fusion", None
    return _step_by_step(lab, piece, other, {**values, **exposed[0]})

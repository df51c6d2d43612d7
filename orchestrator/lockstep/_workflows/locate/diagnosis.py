"""Works out why two backends differ on a few nodes."""

from collections.abc import Collection

import numpy as np

from lockstep._check.compare import has_non_finite
from lockstep._check.rule import NEAR
from lockstep._engines.backends import Backend
from lockstep._onnx.extraction import Subgraph
from lockstep._schema.location import Cause
from lockstep._workflows.locate import tracing
from lockstep._workflows.locate.subgraph_runner import SubgraphRunner, differing
from lockstep_proto._tensors import Tensors


def harmless(
    runner: SubgraphRunner, backend: Backend, names: Collection[str], found: Tensors, values: Tensors
) -> set[str]:
    """Names those of `found` that `backend` gives too when their nodes run alone, or would but for rounding."""
    subgraph = tracing.isolated(runner, [runner.topology.maker[name] for name in names], values)
    if not subgraph.outputs:
        return set()
    with runner.model_of(subgraph, values) as model:
        if not (expected := runner.attempt(backend, model)):
            return set()
        return {*names} - {*runner.beyond_rounding(model, {name: found[name] for name in names}, expected, values)}


def _overflowing(runner: SubgraphRunner, subgraph: Subgraph, values: Tensors) -> int | None:
    """Returns the first node that makes infinite float16 values from finite ones."""
    topology = runner.topology
    for index in subgraph.nodes:
        made = (values[name] for name in topology.nodes[index].output if name in values)
        if any(array.dtype == np.float16 and np.isinf(array).any() for array in made):
            return None if any(has_non_finite(values[x]) for x in topology.reads[index] if x in values) else index
    return None


def _step_by_step(
    runner: SubgraphRunner, subgraph: Subgraph, other: Backend, suspects_values: Tensors
) -> tuple[Cause, int | None]:
    """Blames the first of the suspect's steps that the other backend does not repeat to within rounding, if any."""
    steps, repeated = tracing.own_errors(runner, other, subgraph.nodes, suspects_values)
    beyond = [name for name, one in steps.items() if one.difference or (one.rel_rms or 0) > NEAR]
    excused = harmless(runner, other, beyond, suspects_values, suspects_values)
    if faulty := [name for name in beyond if name not in excused]:
        return "group", runner.topology.maker[faulty[0]]
    if {runner.topology.maker[name] for name in steps} != set(subgraph.nodes):
        return "group", None
    for name, array in repeated.items():
        if array.dtype == np.int64 and not np.array_equal(array, suspects_values[name]):
            return "ties", runner.topology.maker[name]
    return "rounding", None


def diagnose(
    runner: SubgraphRunner, subgraph: Subgraph, values: Tensors, suspect: Backend, other: Backend, found: Tensors
) -> tuple[Cause, int | None] | None:
    """Returns the cause and the node of a group that it lies in, or None if `other` gives `found` after all."""
    with runner.model_of(subgraph, values) as model:
        expected = runner.attempt(other, model)
        if not expected or not (names := differing(runner.compare(model, found, expected, values))):
            return None
        expected = {name: expected[name] for name in names}
        # This can be so only under a tolerance that the user has given.
        is_explained = not runner.beyond_rounding(model, found, expected, values)
    if len(subgraph.nodes) == 1:
        return "rounding" if is_explained else "operator", None
    inner = [name for name in runner.topology.made_by(subgraph.nodes) if name in values]
    with runner.model_of(Subgraph(subgraph.nodes, tuple(inner)), values) as model:
        exposed = runner.attempt(suspect, model)
        for seen in (values, {**values, **(exposed or {})}):
            if (origin := _overflowing(runner, subgraph, seen)) is not None:
                return "overflow", origin
        if not exposed:
            return "rounding" if is_explained else "group", None
        if not differing(runner.compare(model, exposed, expected, values)):
            return "rounding" if is_explained else "fusion", None
    return _step_by_step(runner, subgraph, other, {**values, **exposed})

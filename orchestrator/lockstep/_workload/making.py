"""Makes a case's workload, with the help of services: they try its inputs, and fold its export."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.text_files import read_config
from lockstep._config.specs import CaseSpec
from lockstep._engines.backends import Backend
from lockstep._engines.discovery import exporting_engine
from lockstep._models.fetching import backends_for, fetch_model
from lockstep._models.hub import Offline, is_causal
from lockstep._models.processors import ServiceProcessors
from lockstep._models.sources import Source
from lockstep._onnx.model import Model, load_model
from lockstep._onnx.normalising.cached import folded_file
from lockstep._onnx.shapes import Shapes
from lockstep._runtime.pool import ServicePool
from lockstep._workload.accepted_inputs import check_settings, with_accepted_inputs
from lockstep._workload.extra_sets import with_extra_sets
from lockstep._workload.loading import load_workload
from lockstep._workload.other_models import with_other_models
from lockstep._workload.trials import Trials
from lockstep._workload.varying_sizes import with_varying_sizes
from lockstep._workload.workload import Workload, shape_key

_Workload = TypeVar("_Workload", bound=Workload)


def folded(model: Model, shapes: Mapping[str, Sequence[int]]) -> Model:
    """Folds away the shape arithmetic of our export for one shape, since it trips importers."""
    if model.graph.nodes_of("Shape"):
        with contextlib.suppress(BackendFailure):  # The export as it is will do for most engines.
            found = load_model(folded_file(model, shapes), model.data_folder)
            return replace(model, files=found.files, graph=found.graph, identity=model.sha256)
    return model


def with_fixed_shapes(model: Model, shapes: Shapes, services: ServicePool) -> Model:
    if not model.graph.nodes_of("Shape"):
        return model
    with services.progress.step("Fixing the export's shapes"):
        return folded(model, shapes.by_input)


def unfolded_workload(spec: CaseSpec, source: Source, services: ServicePool) -> Workload:
    """Returns the workload with all of its input sets, and with the model as it was fetched."""
    reload = functools.partial(load_workload, source=source, processors=ServiceProcessors(services))
    trials = Trials(backends_for(spec), services)

    def load(wanted: CaseSpec) -> Workload:
        workload = reload(wanted)
        is_guessed = not source.is_exported and workload.model.files
        return with_accepted_inputs(workload, reload, trials, services.progress) if is_guessed else workload

    workload = with_varying_sizes(spec, load, trials)
    if is_causal(read_config(source.folders, "config.json")):
        workload = workload.with_notes(Note.PROMPT_ALONE.of())
    # Folding renames inner tensors, and drops some.
    if source.is_exported and not workload.model.has_inner_outputs:
        workload = replace(workload, unfolded=workload.model)
    check_settings(workload, trials)
    return with_extra_sets(with_other_models(workload, services), trials.refusal)


def workload_for(spec: CaseSpec, source: Source, services: ServicePool) -> Workload:
    """Returns the workload, in which an export of ours is folded for the shapes of the inputs if those have one."""
    workload = unfolded_workload(spec, source, services)
    model, shapes = workload.model, workload.shapes
    has_one_shape = all(workload.shapes_of(inputs) is shapes for inputs in workload.input_sets[: workload.given_sets])
    if not workload.unfolded or workload.mix or not has_one_shape:
        return workload
    # Each other size gets a form of its own, so that the graph which is timed stays as it is.
    resized = [workload.input_sets[index] for index in workload.resized_sets]
    forms = {shape_key(x): with_fixed_shapes(model, workload.shapes_of(x), services) for x in resized}
    return replace(workload, model=with_fixed_shapes(model, shapes, services), folded_models=forms)


def onnx_workload(spec: CaseSpec, command: str, services: ServicePool) -> tuple[Workload, list[Diagnostic]]:
    """Returns a workload in which every backend runs the ONNX graph, for a command that cuts it up, with notes."""
    try:
        source = fetch_model(spec, services, services.progress)
    except Offline as reason:
        raise BackendFailure("unavailable", str(reason)) from reason
    if source.model and not source.model.files:
        raise UsageError(f"{command} cuts an ONNX graph up, and {spec.model.source} has none: {source.model.refusal}")
    notes = []
    if source.model and source.model.native:
        notes.append(Note.ALL_RUN_EXPORT.of())
        source = replace(source, model=replace(source.model, native=None))
    workload = workload_for(spec, source, services)
    for label in (label for label, other in workload.other_models.items() if not other.files):
        raise UsageError(f"{command} cuts an ONNX graph up, and the model of {label} has none")
    return workload, notes


def _loads_checkpoints(backend: Backend, kind: str, services: ServicePool) -> bool | None:
    """Says whether a backend has the library that loads the hub's checkpoints, or None if its engine never does."""
    if backend.engine:
        return backend.is_default_release if kind in backend.engine.formats else None
    with contextlib.suppress(BackendFailure):  # The run reports a service that does not answer.
        described = services.client_for(backend).description
        if described.engine == exporting_engine():
            return kind in described.formats and "transformers" in described.packages
    return None


def with_checkpoint(
    workload: _Workload, source: Source, services: ServicePool, settings: Mapping[str, str] | None = None
) -> _Workload:
    """Lets the engine that exported a checkpoint run the original, so that the export is checked too.

    `settings` tell it how. By default it is called with the inputs by name.
    """
    model, checkpoint = workload.model, source.checkpoint
    if not checkpoint or model.has_inner_outputs:
        return workload
    able = {_loads_checkpoints(backend, checkpoint.format, services) for backend in backends_for(workload.spec)}
    # Two releases are comparable only if both run the same thing.
    if False in able:
        return workload.with_notes(Note.RUNS_EXPORT.of(engine=exporting_engine()))
    if True not in able:
        return workload
    inputs = json.dumps([one.name for one in model.inputs])
    outputs = json.dumps(model.all_outputs or model.outputs)
    settings = settings or {"inputs": inputs, "keywords": inputs, "outputs": outputs}
    workload = workload.with_notes(Note.RUNS_NATIVELY.of(engine=exporting_engine()))
    return replace(workload, model=replace(model, native=replace(checkpoint, settings=settings)))

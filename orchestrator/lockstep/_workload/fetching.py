"""Fetches a case's model, of whatever kind, and loads its workload."""

import contextlib
import json
from dataclasses import replace

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.progress import Progress
from lockstep._base.text_files import read_config
from lockstep._config.specs import CaseSpec
from lockstep._config.values import FUNCTION_IN_FILE, OPENMMLAB, file_of
from lockstep._engines.backends import Backend, default_backends, on_device
from lockstep._engines.discovery import exporting_engine, model_formats
from lockstep._models.exports import is_export
from lockstep._models.hub import Offline, fetch_from_hub
from lockstep._models.sources import Source, format_of, generated
from lockstep._models.transforms import exporter, transformed
from lockstep._onnx.model import Model, load_model
from lockstep._onnx.shapes import Shapes
from lockstep._runtime.pool import ServicePool
from lockstep._workload.accepted_inputs import with_accepted_inputs
from lockstep._workload.extra_sets import with_extra_sets
from lockstep._workload.language_models import fetch_language_model, generation_workload, is_causal
from lockstep._workload.loading import load_workload
from lockstep._workload.trials import Trials
from lockstep._workload.workload import Workload, shape_key


def backends_for(spec: CaseSpec) -> list[Backend]:
    """Returns those that are named. The default is all engines, or those that read a model with no ONNX form."""
    backends, kind = spec.backends or default_backends(), "onnx" if spec.backends else format_of(spec.model.source)
    if kind != "onnx" and not model_formats()[kind].exports_onnx:
        backends = tuple(backend for backend in backends if backend.engine and kind in backend.engine.formats)
    return on_device(backends, spec.timing.device)


def fetch_model(spec: CaseSpec, services: ServicePool, progress: Progress) -> Source:
    """Raises Offline, or the BackendFailure of a service that was to read it."""
    if spec.timing.scenario == "generate":
        return fetch_language_model(spec, services)
    kind, (scheme, _, rest) = format_of(spec.model.source), spec.model.source.partition(":")
    if spec.model.source.startswith(OPENMMLAB):
        from lockstep._models.openmmlab import build_from_config

        return build_from_config(spec, backends_for(spec), services)
    if spec.model.weights and not FUNCTION_IN_FILE.fullmatch(spec.model.source):
        raise UsageError("--weights go with a model that is given as file.py:factory or mm:CONFIG.py")
    if scheme == "ops":
        return generated(rest, spec.inputs.shape.dims)
    if scheme == "hf":
        return fetch_from_hub(rest, services, progress)
    path = file_of(spec.model.source)
    # Hugging Face's layout keeps the ONNX file one folder down.
    folders = [path.parent, path.absolute().parents[1]] if path.absolute().parent.name == "onnx" else [path.parent]
    if kind == "onnx":
        return Source(path, folders=folders, is_exported=is_export(path.parent))
    from lockstep._models.native import load_native

    spec = spec.updated(any_batch=True) if spec.timing.scenario == "throughput" else spec
    model, notes = load_native(spec, kind, backends_for(spec), services, progress)
    return Source(path, model=model, folders=folders, notes=notes, is_exported=bool(model.files))


def with_fixed_shapes(model: Model, shapes: Shapes, services: ServicePool, progress: Progress) -> Model:
    """Folds away the shape arithmetic of our export for one shape, since it trips importers."""
    if any(node.op_type == "Shape" for node in model.graph.makers.values()):
        with contextlib.suppress(BackendFailure):  # The export as it is will do for most engines.
            options, title = {"shapes": json.dumps(shapes.by_input)}, "Fixing the export's shapes"
            folded = load_model(
                transformed(exporter(), "fold", model.onnx, options, services, progress, title) / "model.onnx"
            )
            return replace(model, files=folded.files, graph=folded.graph, identity=model.sha256)
    return model


def workload_for(spec: CaseSpec, source: Source, services: ServicePool, progress: Progress) -> Workload:
    if spec.timing.scenario == "generate":
        return generation_workload(spec, source, services)
    workload = load_workload(spec, source)
    if is_causal(read_config(source.folders, "config.json")):
        workload.notes.append(Note.PROMPT_ALONE.of())
    trials = Trials(backends_for(spec), services)
    if not source.is_exported and workload.model.files:
        workload = with_accepted_inputs(workload, source, trials, progress)
    model, shapes = workload.model, workload.shapes
    # Folding renames inner tensors, and drops some.
    is_whole = set(model.outputs) <= set(model.all_outputs or model.outputs)
    has_one_shape = all(workload.shapes_of(inputs) is shapes for inputs in workload.input_sets)
    workload = with_extra_sets(workload, trials.refusal)
    if not (source.is_exported and is_whole and has_one_shape) or spec.timing.scenario == "throughput":
        return workload
    # Each other size gets a form of its own, so that the graph which is timed stays as it is.
    resized = [workload.input_sets[index] for index in workload.resized_sets]
    folded = {shape_key(x): with_fixed_shapes(model, workload.shapes_of(x), services, progress) for x in resized}
    return replace(workload, model=with_fixed_shapes(model, shapes, services, progress), folded_models=folded)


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
    return workload_for(spec, source, services, services.progress), notes


def _loads_checkpoints(backend: Backend, kind: str, services: ServicePool) -> bool | None:
    """Says whether a backend has the library that loads the hub's checkpoints, or None if its engine never does."""
    if backend.engine:
        return backend.is_pinned if kind in backend.engine.formats else None
    with contextlib.suppress(BackendFailure):  # The run reports a service that does not answer.
        described = services.client_for(backend).description
        if described.engine == exporting_engine():
            return kind in described.formats and "transformers" in described.packages
    return None


def with_checkpoint(workload: Workload, source: Source, services: ServicePool) -> Workload:
    """Lets the engine that exported a checkpoint run the original, so that the export is checked too."""
    model, checkpoint = workload.model, source.checkpoint
    outputs = model.all_outputs or model.outputs
    if not checkpoint or not set(model.outputs) <= set(outputs):
        return workload
    able = {_loads_checkpoints(backend, checkpoint.format, services) for backend in backends_for(workload.spec)}
    # Two releases are comparable only if both run the same thing.
    if False in able:
        workload.notes.append(Note.RUNS_EXPORT.of(engine=exporting_engine()))
    elif True in able:
        workload.notes.append(Note.RUNS_NATIVELY.of(engine=exporting_engine()))
        if workload.spec.timing.scenario == "generate":
            return replace(workload, model=replace(model, native=replace(checkpoint, settings={"generate": "true"})))
        inputs = json.dumps([one.name for one in model.inputs])
        settings = {"inputs": inputs, "keywords": inputs, "outputs": json.dumps(outputs)}
        return replace(workload, model=replace(model, native=replace(checkpoint, settings=settings)))
    return workload

"""Loads models in an engine's own format. A service says what they take and give, and may export them to ONNX."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.files import first_bytes
from lockstep._base.python_files import with_imports
from lockstep._base.text_files import TextReader
from lockstep._config.specs import CaseSpec
from lockstep._data.classes import Classes
from lockstep._data.kinds import data_kind, holds_rows
from lockstep._data.samples import label_key, open_samples, tables
from lockstep._engines.backends import Backend
from lockstep._engines.discovery import model_formats
from lockstep._models.transforms import exporter, transformed
from lockstep._onnx.graph import Graph
from lockstep._onnx.model import Model, ModelInput, load_model
from lockstep._runtime.pool import ServicePool
from lockstep_proto._tensors import Tensors


def _artifact(spec: CaseSpec, kind: str) -> Artifact:
    if not model_formats()[kind].is_factory:
        path = Path(spec.model.source)
        return Artifact(kind, [*map(ArtifactFile.of, (path, *model_formats()[kind].companions_of(path)))])
    file, _, factory = spec.model.source.rpartition(":")
    files, settings = with_imports(Path(file)), {"factory": factory}
    if spec.model.weights:
        first_bytes(spec.model.weights, "the weights")
        settings["weights"] = spec.model.weights.name
        files.append(files[0].neighbour(spec.model.weights))
    return Artifact(kind, files, settings)


def _hint(name: str, dtype: "np.dtype[Any]", shapes: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Describes an input. A size that varies is symbolic, and is tried at its largest, since 1 looks constant."""
    sizes = [*zip(*(shape for shape in shapes if len(shape) == len(shapes[0])), strict=True)]
    dims = [some[0] if len(set(some)) == 1 else f"{name or 'input'}_{axis}" for axis, some in enumerate(sizes)]
    return {"name": name, "dtype": dtype.name, "dims": dims, "example": [*map(max, sizes)]}


def _of_arrays(spec: CaseSpec, input_names: Sequence[str]) -> list[dict[str, Any]]:
    """Describes the user's arrays as they would be read for a model with inputs of these names."""
    if holds_rows(spec, input_names):
        for _, arrays in tables(spec.inputs.sources, input_names):
            kept = {name: rows for name, rows in arrays.items() if name != label_key(arrays, input_names)}
            shapes = {name: (spec.inputs.shape.batch_size or 1, *rows.shape[1:]) for name, rows in kept.items()}
            return [_hint(name, kept[name].dtype, [shape]) for name, shape in shapes.items()]
    files = tables(spec.inputs.sources, input_names)
    sets = [{name: (x.dtype, x.shape) for name, x in arrays.items()} for _, arrays in files]
    return [_hint(name, dtype, [one[name][1] for one in sets if name in one]) for name, (dtype, _) in sets[0].items()]


def _hints(spec: CaseSpec) -> dict[str, Any]:
    shapes = spec.inputs.shape.shapes
    inputs = [{"name": name, "dtype": "", "dims": [*shape], "example": [*shape]} for name, shape in shapes.items()]
    kind = data_kind(spec) if spec.inputs.sources else ""
    size = spec.inputs.images.size
    if_named = []
    if kind in ("idx", "cifar"):
        samples = open_samples(spec.updated(labels=None), kind, Classes({}, None), TextReader(), input_names=[])
        size = size or next((pixels.shape[:2] for pixels, _, _ in samples.read()), None)
    elif kind == "sets":
        # `y` is not the labels, and a.npy and b.npy are not two sets, if the model has parameters of those names.
        names = [name or Path(title).stem for title, arrays in tables(spec.inputs.sources, []) for name in arrays]
        inputs, if_named = _of_arrays(spec, []), _of_arrays(spec, [*dict.fromkeys(names)])
    return {"inputs": inputs, "if_named": if_named, "batch_size": spec.inputs.shape.batch_size, "image_size": size}


def _readers(spec: CaseSpec, kind: str, backends: Sequence[Backend], services: ServicePool) -> list[Backend]:
    readers = [exporter()] if model_formats()[kind].exports_onnx else []
    for backend in backends:
        with contextlib.suppress(BackendFailure):  # The run reports a service that does not answer.
            formats = backend.engine.formats if backend.engine else services.client_for(backend).description.formats
            is_repeat = any((one.engine, one.version) == (backend.engine, backend.version) for one in readers)
            if kind in formats and (not is_repeat or backend.wheel or backend.image or not backend.engine):
                readers.append(backend)
    if not readers:
        raise UsageError(f"{spec.model.source} is {model_formats()[kind].title}, which none of the backends reads")
    return readers


def _described(
    spec: CaseSpec, source: Artifact, readers: Sequence[Backend], services: ServicePool, options: dict[str, str]
) -> Path:
    """Has the first reader that can do so describe the model, since a file may need the release that wrote it."""
    progress, failures = services.progress, []
    for backend in readers:
        libraries = {name: ArtifactFile.of(path) for name, path in backend.files.items()}
        sent = replace(source, files=[*source.files, *libraries.values()])
        named: Mapping[str, str] = {**options, **{name: file.name for name, file in libraries.items()}}
        try:
            return transformed(backend, "describe", sent, named, services, progress, f"Reading {spec.model.source}")
        except BackendFailure as failure:
            failures.append(failure)
    last = next((one for one in failures[::-1] if one.status != "unavailable"), failures[0])
    if last.status in ("unsupported", "error"):
        raise UsageError(f"{spec.model.source}: {last.message}")
    raise last


def load_native(
    spec: CaseSpec, kind: str, backends: Sequence[Backend], services: ServicePool, file: Path | None = None
) -> tuple[Model, list[Diagnostic]]:
    """Returns the model and notes on it. Raises BackendFailure if no service could look at it.

    `file` is given where the model was built from what the user named.
    """
    source = Artifact(kind, [ArtifactFile.of(file)]) if file else _artifact(spec, kind)
    options = {"hints": json.dumps(_hints(spec))}
    options |= {"outputs": json.dumps(spec.model.output_names)} if model_formats()[kind].picks_outputs else {}
    options |= {"any_batch": "true"} if spec.model.any_batch else {}
    return _loaded(source, _described(spec, source, _readers(spec, kind, backends, services), services, options))


def load_build(
    spec: CaseSpec, path: Path, kind: str, backend: Backend, services: ServicePool, inputs: Tensors
) -> Model:
    """Returns a file that stands in for the case's model on one backend. It is tried on inputs like these."""
    spec = spec.updated(source=str(path), weights=None)
    hints = {"inputs": [_hint(name, array.dtype, [array.shape]) for name, array in inputs.items()]}
    source, options = _artifact(spec, kind), {"hints": json.dumps(hints), "stands_in": "true"}
    return _loaded(source, _described(spec, source, [backend], services, options))[0]


def _loaded(source: Artifact, folder: Path) -> tuple[Model, list[Diagnostic]]:
    kind = source.format
    signature = json.loads((folder / "signature.json").read_text(encoding="utf-8"))
    settings, files = {**source.settings, **signature["settings"]}, list(source.files)
    notes = [Note.FROM_SERVICE.of(message=text) for text in signature["notes"]]
    if "weights" in signature["settings"]:
        files.append(files[0].neighbour(folder / settings["weights"]))
    native = Artifact(kind, files, settings)
    identity = ArtifactFile.digest_of(source.files)
    if (folder / "model.onnx").exists():
        return replace(load_model(folder / "model.onnx"), native=native, identity=identity), notes
    inputs = tuple(ModelInput(one["name"], one["dtype"], tuple(one["dims"])) for one in signature["inputs"])
    refusal = signature["refusal"] or f"the model is {model_formats()[kind].title}, which this engine does not read"
    return Model((), inputs, tuple(signature["outputs"]), Graph(onnx.ModelProto()), native, refusal, identity), notes

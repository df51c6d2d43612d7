"""Fits the model of a backend that has the option `model` to the case's own, by name or else by order."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lockstep._base.artifacts import ArtifactFile
from lockstep._base.cache import build_once, cache_root, fingerprint
from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import UsageError
from lockstep._config.specs import ShapeRequest
from lockstep._engines.backends import Backend
from lockstep._models.builds import EXPORT, Build, export_artifact, export_signature, open_build
from lockstep._onnx.model import Model, ModelInput, load_model
from lockstep._onnx.picking import pick_outputs
from lockstep._onnx.shapes import resolve_shapes
from lockstep._runtime.pool import ServicePool
from lockstep._workload.workload import Workload


def _by_order(own: Sequence[str], wanted: Sequence[str]) -> dict[str, str]:
    """Pairs the names that only one side has, if there are as many on each."""
    ours, theirs = [name for name in own if name not in wanted], [name for name in wanted if name not in own]
    return dict(zip(ours, theirs, strict=True)) if len(ours) == len(theirs) else {}


def _kind(dtype: str) -> str:
    """Names the types that can stand in for this one. Bytes are pixels or codes, whose range is their meaning."""
    return "float" if dtype.startswith("float") else "int" if dtype in ("int32", "int64") else dtype


class _Match:
    """Gives another model's inputs and outputs the names that they have in the case's model."""

    def __init__(self, main: Model, inputs: Sequence[ModelInput], outputs: Sequence[str], path: Path) -> None:
        self.renamed = _by_order([one.name for one in inputs], [one.name for one in main.inputs])
        self.inputs = tuple(replace(one, name=self.renamed.get(one.name, one.name)) for one in inputs)
        dtypes = {one.name: one.dtype for one in main.inputs}
        if {one.name: _kind(one.dtype) for one in self.inputs} != {name: _kind(x) for name, x in dtypes.items()}:
            theirs = {one.name: one.dtype for one in inputs}
            raise UsageError(f"{path} takes the inputs {theirs}, but the main model takes {dtypes}")
        self.input_dtypes = {one.name: one.dtype for one in self.inputs if one.dtype != dtypes[one.name]}
        renamed_outputs = _by_order(outputs, main.all_outputs or main.outputs)
        self.outputs = [renamed_outputs.get(name, name) for name in outputs]
        # With one input and one output, there is nothing to get wrong.
        self.is_a_guess = max(len(self.renamed), len(renamed_outputs)) > 1
        self.renamed |= renamed_outputs

    def notes(self, label: str) -> list[Diagnostic]:
        pairs = [f"{own} as {name}" for own, name in self.renamed.items()]
        return [Note.MATCHED_BY_ORDER.of(label, pairs=pairs)] if self.is_a_guess else []


def _renamed(model: Model, names: Mapping[str, str]) -> Model:
    def save(folder: Path) -> None:
        from lockstep._onnx import editing

        opened = editing.open_model(model, with_data=False)
        editing.rename(opened, names)
        editing.save_without_data(opened, folder / "model.onnx")

    folder = build_once(cache_root() / "models" / f"renamed-{fingerprint(model.files[0].sha256, names)}", save)
    return replace(load_model(folder / "model.onnx", model.data_folder), identity=model.sha256)


def _in_onnx(build: Build, workload: Workload) -> tuple[Model, _Match]:
    model = load_model(build.path)
    match = _Match(workload.model, model.inputs, model.outputs, build.path)
    model = _renamed(model, match.renamed) if match.renamed else model
    model = pick_outputs(model, workload.spec.model.output_names, [])
    library = (model.files[0].neighbour(build.library),) if build.library else ()
    return replace(model, settings=build.settings, extra_files=library, input_dtypes=match.input_dtypes), match


def _in_own_format(build: Build, backend: Backend, workload: Workload, services: ServicePool) -> tuple[Model, _Match]:
    """Returns a model with the graph of the case's own, which says how its outputs are to be judged."""
    from lockstep._models.native import load_build

    main = workload.model
    if main.has_inner_outputs:
        raise UsageError(f"--output-name picks a tensor inside the model, which {build.path} does not give")
    if build.format == EXPORT:
        artifact = export_artifact(build)
        inputs, outputs = export_signature(build)
    else:
        loaded = load_build(workload.spec, build.path, build.format, backend, services, workload.input_sets[0])
        assert loaded.native
        artifact, inputs, outputs = loaded.native, loaded.inputs, loaded.outputs
    match = _Match(main, inputs, outputs, build.path)
    if missing := [name for name in main.outputs if name not in match.outputs]:
        raise UsageError(f"{build.path} gives the outputs {', '.join(outputs)}, of which none matches {missing[0]!r}")
    names = {"own_inputs": [x.name for x in inputs], "inputs": [x.name for x in match.inputs], "outputs": match.outputs}
    settings = {**artifact.settings, **build.settings, **{key: json.dumps(value) for key, value in names.items()}}
    files = [*artifact.files, *([artifact.files[0].neighbour(build.library)] if build.library else [])]
    refusal = f"{build.path} is in a format that this engine does not read"
    native = replace(artifact, files=files, settings=settings, input_dtypes=match.input_dtypes)
    model = Model((), match.inputs, main.outputs, main.graph, native, refusal, ArtifactFile.digest_of(artifact.files))
    return replace(model, all_outputs=main.all_outputs, input_dtypes=match.input_dtypes), match


def with_other_models(workload: Workload, services: ServicePool) -> Workload:
    """Raises the BackendFailure of a service that was to read a file in its engine's own format."""
    others, notes = {}, []
    for backend in (backend for backend in workload.spec.backends if backend.model):
        build = open_build(backend)
        is_onnx = build.format == "onnx"
        model, match = _in_onnx(build, workload) if is_onnx else _in_own_format(build, backend, workload, services)
        # A mix is padded to the shapes of a file that has fixed ones.
        if not workload.mix:
            resolve_shapes(model, ShapeRequest(workload.shapes.by_input), str(backend.model))
        others[backend.label] = model
        notes += match.notes(backend.label)
    return replace(workload, other_models=others).with_notes(*notes)

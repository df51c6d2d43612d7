"""Loads a case's model and inputs into a workload."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import UsageError, choices
from lockstep._base.text_files import TextReader, read_config
from lockstep._config.preprocessing import Preprocessing
from lockstep._config.specs import CaseSpec
from lockstep._data.batches import Batches
from lockstep._data.binding import bind_inputs, bind_outputs, merged
from lockstep._data.classes import Classes
from lockstep._data.generate import InputGenerator
from lockstep._data.input_sets import read_sets
from lockstep._data.kinds import data_kind, holds_rows
from lockstep._data.processors import Processors
from lockstep._data.samples import Samples, open_samples
from lockstep._engines.discovery import exporting_engine
from lockstep._models.sources import Source
from lockstep._onnx.model import Model, load_model
from lockstep._onnx.picking import pick_outputs
from lockstep._onnx.shapes import resolve_shapes
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors

# This many batches of streamed data are kept as the input sets.
_KEPT_BATCHES = 3


def _of_sets(spec: CaseSpec, model: Model, notes: list[Diagnostic]) -> Workload:
    given = merged([one for source in spec.inputs.sources for one in read_sets(source, "--inputs")], model)
    input_sets: list[Tensors] = [bind_inputs(one, model, notes) for one in given]
    all_shapes = []
    for one, inputs in zip(given, input_sets, strict=True):
        sizes, where = {name: array.shape for name, array in inputs.items()}, f"--inputs {one.title}".strip()
        for name, shape in spec.inputs.shape.shapes.items():
            if tuple(shape) != sizes.get(name):
                raise UsageError(f"--shape {name} does not match {where}: drop --shape")
        all_shapes.append(resolve_shapes(model, replace(spec.inputs.shape, shapes=sizes), where))
    workload = Workload(spec, model, all_shapes[0], tuple(input_sets), titles=[one.title for one in given])
    # Test data holds the model's own outputs, and not the inner tensors that may have been picked.
    if spec.check.expected is None and all(one.expected for one in given) and not model.has_inner_outputs:
        expected = [bind_outputs(one.expected, model, one.title, is_ordered=True) for one in given]
        return replace(workload, expected=expected)
    return workload


def _generated(spec: CaseSpec, model: Model, notes: list[Diagnostic]) -> Workload:
    shapes = resolve_shapes(model, spec.inputs.shape)
    generator = InputGenerator(model, spec)
    input_sets = generator.usual_sets(shapes)
    if fitted := sorted(generator.fitted_inputs):
        notes.append(Note.FITTED_INPUTS.of(names=fitted))
    workload = Workload(spec, model, shapes, tuple(input_sets), fitted_inputs=fitted)
    if not spec.inputs.is_only_timed and (wide := generator.wide_set(shapes)):
        return replace(workload.with_set(wide, "of wider range"), wide_set=len(input_sets))
    return workload


def _class_count(model: Model) -> int | None:
    dims = model.graph.dimensions(model.scores)[1:]
    return math.prod(map(int, dims)) if dims and all(isinstance(dim, int) for dim in dims) else None


def samples_for(spec: CaseSpec, kind: str, model: Model, folders: Sequence[Path], notes: list[Diagnostic]) -> Samples:
    reader = TextReader(spec.inputs.encoding, notes)
    classes = Classes.read(spec.check.classes, read_config(folders, "config.json"), _class_count(model), reader)
    samples = open_samples(spec, kind, classes, reader, [one.name for one in model.inputs])
    if spec.check.needs_labels and not samples.has_labels:
        raise UsageError("accuracy needs labels: pass --labels, or put each class's files into a subfolder")
    return samples


def _of_samples(
    spec: CaseSpec, kind: str, model: Model, source: Source, processors: Processors, notes: list[Diagnostic]
) -> Workload:
    if spec.check.expected is not None:
        raise UsageError("--expected goes with whole input sets, and not with images, audio, text or labels")
    samples = samples_for(spec, kind, model, source.folders, notes)
    batches = Batches(samples, spec, model, source.folders, processors, notes)
    kept = list(itertools.islice(batches, _KEPT_BATCHES))
    titles = [batch.title for batch in kept]
    return Workload(spec, model, batches.shapes, tuple(batch.inputs for batch in kept), titles=titles, batches=batches)


def _with_inputs(
    spec: CaseSpec, model: Model, source: Source, processors: Processors, notes: list[Diagnostic]
) -> Workload:
    kind = data_kind(spec, model) if spec.inputs.sources else ""
    if spec.inputs.images != Preprocessing() and kind in ("", "sets", "lines", "texts", "recordings"):
        raise UsageError("--resize, --crop, --mean, --std, --white and --channel-order apply to images in --inputs")
    if not spec.inputs.sources:
        if spec.check.needs_labels:
            raise UsageError("accuracy needs data: pass --inputs, with --labels")
        if spec.check.expected is not None and model.inputs:
            raise UsageError("--expected needs --inputs: the outputs that it holds belong to certain inputs")
        return _generated(spec, model, notes)
    if kind != "sets" or holds_rows(spec, [one.name for one in model.inputs]):
        return _of_samples(spec, kind, model, source, processors, notes)
    if spec.inputs.distributions:
        raise UsageError("--rng is for generated inputs: drop it, or --inputs")
    return _of_sets(spec, model, notes)


def load_workload(spec: CaseSpec, source: Source, processors: Processors) -> Workload:
    notes = list(source.notes)
    dims = spec.inputs.shape.dims
    spec = source.applied_to(spec).updated(dims={name: size for name, size in dims.items() if name not in source.sizes})
    if source.model and source.model.native and source.model.files:
        notes.append(Note.RUNS_NATIVELY.of(engine=exporting_engine()))
    model = pick_outputs(source.model or load_model(source.path), spec.model.output_names, notes)
    for flag, names in (("--tolerance", filter(None, spec.check.tolerances)), ("--unordered", spec.check.unordered)):
        for name in names:
            if name not in model.outputs:
                raise UsageError(f"{flag}: the model has no output {name!r}: {choices(name, model.outputs)}")
    for name in spec.inputs.distributions.keys() - (inputs := [one.name for one in model.inputs]):
        raise UsageError(f"--rng: the model has no input {name!r}: {choices(name, inputs)}")
    workload = _with_inputs(spec, model, source, processors, notes)
    if spec.check.expected is not None:
        given = read_sets(spec.check.expected, "--expected")
        if len(given) != len(workload.input_sets):
            raise UsageError(f"--expected has {len(given)} sets of outputs, for {len(workload.input_sets)} of inputs")
        expected = [bind_outputs(x.arrays, model, f"--expected {x.title}", is_ordered=x.is_ordered) for x in given]
        workload = replace(workload, expected=expected)
    shapes = workload.shapes
    if shapes.assumed:
        notes.append(Note.ASSUMED_SIZES.of(sizes=dict(shapes.assumed)))
    return replace(workload, notes=tuple(notes), sizes=source.sizes, commit=source.commit, folders=source.folders)

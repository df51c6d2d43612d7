"""Loads a case's model and inputs into a workload."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import UsageError, choices
from lockstep._base.text_files import TextReader, read_config
from lockstep._config.preprocessing import Preprocessing
from lockstep._config.specs import CaseSpec, ShapeRequest
from lockstep._engines.backends import Backend
from lockstep._engines.discovery import exporting_engine
from lockstep._onnx.model import Model, load_model
from lockstep._onnx.picking import pick_outputs
from lockstep._onnx.shapes import Shapes, resolve_shapes
from lockstep._workload.data.batches import Batches
from lockstep._workload.data.binding import bind_inputs, bind_outputs, merged
from lockstep._workload.data.classes import Classes
from lockstep._workload.data.generate import InputGenerator
from lockstep._workload.data.input_sets import read_sets
from lockstep._workload.data.samples import Samples, kind_of, label_key, open_samples, tables
from lockstep._workload.sources import Source, format_of
from lockstep_proto._tensors import Tensors, set_sha256

# This many batches of streamed data are kept as the input sets.
_KEPT_BATCHES = 3


def shape_key(inputs: Tensors) -> object:
    return frozenset((name, array.shape) for name, array in inputs.items())


@dataclass(frozen=True)
class Workload:
    spec: CaseSpec
    model: Model
    # These are the shapes of the first input set.
    shapes: Shapes
    # The first is timed, and all are checked.
    input_sets: list[Tensors]
    notes: list[Diagnostic]
    # There is one for each input set, or none at all.
    expected: Sequence[Tensors] = ()
    # These say which file each input set came from, or what is special about a generated one.
    titles: list[str] = field(default_factory=list)
    # This streams all of the data. The input sets are its first batches, and those on which backends differ.
    batches: Batches | None = None
    # These are keyed by label, for the backends with a `model` option.
    other_models: Mapping[str, Model] = field(default_factory=dict)
    # The outputs of the backends with these labels are not checked.
    only_timed: Collection[str] = ()
    # A generated model has these sizes built in.
    sizes: Mapping[str, int] = field(default_factory=dict)
    commit: str | None = None
    # This is the index of the generated set of wider range.
    wide_set: int | None = None
    # This is the index of the generated set on which the outputs only have to stay finite.
    large_set: int | None = None
    # This gives, by the index of each set of another size, the dimensions that differ in it.
    resized_sets: Mapping[int, Mapping[str, int]] = field(default_factory=dict)
    # Where the model is an export that was folded for the first shapes, these are its forms for others, by `shape_key`.
    folded_models: Mapping[object, Model] = field(default_factory=dict)
    # These generated inputs had values moved into the domain of an operator such as Log.
    fitted_inputs: Sequence[str] = ()
    # A step's work is counted at these shapes, where a call is a whole generation.
    counted_shapes: Mapping[str, Sequence[int]] | None = None
    # This turns tokens into text.
    decode: Callable[[list[int]], str] = str
    # These are the indices of the larger batches that a search for throughput has added.
    stacked_sets: list[int] = field(default_factory=list)
    _hashes: list[str] = field(default_factory=list, init=False)

    @property
    def input_set_sha256(self) -> list[str]:
        self._hashes.extend(set_sha256(inputs) for inputs in self.input_sets[len(self._hashes) :])
        return self._hashes

    @property
    def given_sets(self) -> int:
        return min([*self.stacked_sets, *self.extra_sets], default=len(self.input_sets))

    def forget_hashes(self) -> None:
        """Must be called when an input set has been replaced."""
        self._hashes.clear()

    @property
    def extra_sets(self) -> list[int]:
        """Returns the indices of the sets that the model itself may not accept."""
        return sorted(index for index in (self.wide_set, self.large_set, *self.resized_sets) if index is not None)

    def model_for(self, label: str, input_set: int = 0) -> Model:
        return self.other_models.get(label) or self.model_on(self.input_sets[input_set])

    def model_on(self, inputs: Tensors) -> Model:
        return self.folded_models.get(shape_key(inputs), self.model)

    def with_set(self, inputs: Tensors, detail: str) -> "Workload":
        """Returns the workload with one more input set. `detail` says what is special about it."""
        title = detail and f"input set {len(self.input_sets) + 1}, {detail}"
        return replace(self, input_sets=[*self.input_sets, inputs], titles=[*self.titles, title])

    def only(self, inputs: Tensors) -> "Workload":
        """Returns the workload with these inputs as its one set."""
        plain = replace(self, wide_set=None, large_set=None, resized_sets={}, stacked_sets=[], titles=[])
        return replace(plain, model=self.model_on(inputs), folded_models={}, input_sets=[inputs])

    def shapes_of(self, inputs: Tensors) -> Shapes:
        given = {name: array.shape for name, array in inputs.items()}
        return self.shapes if given == self.shapes.by_input else resolve_shapes(self.model, ShapeRequest(given))


def _other_model(backend: Backend, spec: CaseSpec, model: Model, shapes: Shapes) -> Model:
    assert backend.model
    if format_of(str(backend.model)) != "onnx":
        raise UsageError(f"backend {backend.text!r}: the option model takes an ONNX file")
    other = pick_outputs(load_model(backend.model), spec.model.output_names, [])
    ours, theirs = ({spec.name: spec.dtype for spec in m.inputs} for m in (model, other))
    if ours != theirs:
        raise UsageError(f"{backend.model} takes the inputs {theirs}, but the main model takes {ours}")
    resolve_shapes(other, ShapeRequest(shapes.by_input), str(backend.model))
    return other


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
    workload = Workload(spec, model, all_shapes[0], input_sets, notes, titles=[one.title for one in given])
    # Test data holds the model's own outputs, and not the inner tensors that may have been picked.
    if (
        spec.check.expected is None
        and all(one.expected for one in given)
        and {*model.outputs} <= {*(model.all_outputs or model.outputs)}
    ):
        expected = [bind_outputs(one.expected, model, one.title, is_ordered=True) for one in given]
        return replace(workload, expected=expected)
    return workload


def _generated(spec: CaseSpec, model: Model, notes: list[Diagnostic]) -> Workload:
    shapes, generator = resolve_shapes(model, spec.inputs.shape), InputGenerator(model, spec)
    input_sets = generator.usual_sets(shapes)
    if fitted := sorted(generator.fitted_inputs):
        notes.append(Note.FITTED_INPUTS.of(names=fitted))
    workload = Workload(spec, model, shapes, input_sets, notes, titles=[""] * len(input_sets), fitted_inputs=fitted)
    if wide := generator.wide_set(shapes):
        return replace(workload.with_set(wide, "of wider range"), wide_set=len(input_sets))
    return workload


def _class_count(model: Model) -> int | None:
    dims = model.graph.dimensions(model.scores)[1:]
    return math.prod(map(int, dims)) if dims and all(isinstance(dim, int) for dim in dims) else None


def samples_for(spec: CaseSpec, kind: str, model: Model, folders: Sequence[Path], notes: list[Diagnostic]) -> Samples:
    reader = TextReader(spec.inputs.encoding, notes)
    classes = Classes.read(spec.check.classes, read_config(folders, "config.json"), _class_count(model), reader)
    samples = open_samples(
        spec.inputs.sources,
        kind,
        spec.check.labels,
        classes,
        reader,
        image_suffixes=spec.inputs.image_suffixes,
        input_names=[one.name for one in model.inputs],
        needs_labels=spec.check.needs_labels,
    )
    if spec.check.needs_labels and not samples.has_labels:
        raise UsageError("accuracy needs labels: pass --labels, or put each class's files into a subfolder")
    return samples


def _of_samples(spec: CaseSpec, kind: str, model: Model, source: Source, notes: list[Diagnostic]) -> Workload:
    if spec.check.expected is not None:
        raise UsageError("--expected goes with whole input sets, and not with images, audio, text or labels")
    batches = Batches(samples_for(spec, kind, model, source.folders, notes), spec, model, source.folders, notes)
    kept = list(itertools.islice(batches, _KEPT_BATCHES))
    titles = [batch.title for batch in kept]
    return Workload(
        spec, model, batches.shapes, [batch.inputs for batch in kept], notes, titles=titles, batches=batches
    )


def holds_rows(spec: CaseSpec, input_names: Sequence[str]) -> bool:
    """Says whether arrays are samples along their first axis, and not one input set."""
    if spec.check.needs_labels:
        return True
    # The reader of whole sets says best what is wrong with a file.
    with contextlib.suppress(UsageError):
        for _, arrays in tables(spec.inputs.sources, input_names):
            sizes = {rows.shape[:1] for rows in arrays.values()}
            is_longer = min(sizes, default=()) > (spec.inputs.shape.batch_size or math.inf,)
            return len(sizes) == 1 and (is_longer or label_key(arrays, input_names) is not None)
    return False


def data_kind(spec: CaseSpec) -> str:
    kinds = {
        kind_of(one, spec.inputs.image_suffixes) if isinstance(one, Path) else "sets" for one in spec.inputs.sources
    }
    if len(kinds) > 1:
        raise UsageError("--inputs are of different kinds: give one kind at a time")
    return kinds.pop()


def _with_inputs(spec: CaseSpec, model: Model, source: Source, notes: list[Diagnostic]) -> Workload:
    kind = data_kind(spec) if spec.inputs.sources else ""
    if spec.inputs.images != Preprocessing() and kind in ("", "sets", "lines", "texts", "recordings"):
        raise UsageError("--resize, --crop, --mean, --std, --white and --channel-order apply to images in --inputs")
    if not spec.inputs.sources:
        if spec.check.needs_labels:
            raise UsageError("accuracy needs data: pass --inputs, with --labels")
        if spec.check.expected is not None and model.inputs:
            raise UsageError("--expected needs --inputs: the outputs that it holds belong to certain inputs")
        return _generated(spec, model, notes)
    if kind != "sets" or holds_rows(spec, [one.name for one in model.inputs]):
        return _of_samples(spec, kind, model, source, notes)
    if spec.inputs.distributions:
        raise UsageError("--rng is for generated inputs: drop it, or --inputs")
    return _of_sets(spec, model, notes)


def load_workload(spec: CaseSpec, source: Source) -> Workload:
    notes, dims = list(source.notes), spec.inputs.shape.dims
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
    workload = _with_inputs(spec, model, source, notes)
    if spec.check.expected is not None:
        given = read_sets(spec.check.expected, "--expected")
        if len(given) != len(workload.input_sets):
            raise UsageError(f"--expected has {len(given)} sets of outputs, for {len(workload.input_sets)} of inputs")
        expected = [bind_outputs(x.arrays, model, f"--expected {x.title}", is_ordered=x.is_ordered) for x in given]
        workload = replace(workload, expected=expected)
    shapes = workload.shapes
    notes += [Note.ASSUMED_SIZES.of(sizes=dict(shapes.assumed))] if shapes.assumed else []
    others = {backend.label: _other_model(backend, spec, model, shapes) for backend in spec.backends if backend.model}
    return replace(workload, other_models=others, sizes=source.sizes, commit=source.commit)

"""Defines a workload, which is a model with the inputs that every backend gets."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from lockstep._base.diagnostics import Diagnostic
from lockstep._config.specs import CaseSpec, ShapeRequest
from lockstep._data.batches import Batches
from lockstep._onnx.model import Model
from lockstep._onnx.shapes import Shapes, resolve_shapes
from lockstep._workload.mix import MOST_BYTES, MOST_REQUESTS, Mix
from lockstep_proto._tensors import Tensors, set_sha256


def shape_key(inputs: Tensors) -> object:
    return frozenset((name, array.shape) for name, array in inputs.items())


@dataclass(frozen=True)
class Workload:
    """Is a value: whatever adds an input set or a note makes a new one."""

    spec: CaseSpec
    model: Model
    # These are the shapes of the first input set.
    shapes: Shapes
    # All are checked. `requests` says what is timed.
    input_sets: Sequence[Tensors]
    notes: Sequence[Diagnostic] = ()
    # There is one for each input set, or none at all.
    expected: Sequence[Tensors] = ()
    # These say which file each input set came from, or what is special about a generated one.
    titles: Sequence[str] = ()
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
    # A scenario has added the sets from this index on.
    first_added_set: int | None = None
    # This is set if the timed calls differ in size.
    mix: Mix | None = None
    # This is Lockstep's own export with its sizes still symbolic, if the model is or may be folded.
    unfolded: Model | None = None
    # The model's configs and its tokenizer may lie in these folders.
    folders: Sequence[Path] = ()

    @functools.cached_property
    def input_set_sha256(self) -> Sequence[str]:
        return tuple(map(set_sha256, self.input_sets))

    @property
    def given_sets(self) -> int:
        return min([*self.extra_sets, self.first_added_set or len(self.input_sets)])

    @property
    def extra_sets(self) -> list[int]:
        """Returns the indices of the sets that the model itself may not accept."""
        return sorted(index for index in (self.wide_set, self.large_set, *self.resized_sets) if index is not None)

    @functools.cached_property
    def request_sets(self) -> Sequence[int | None]:
        """Returns the input set that each request is. A request from streamed data may be none."""
        if self.mix:
            indices = {sha256: index for index, sha256 in enumerate(self.input_set_sha256)}
            return [*map(indices.get, self.mix.hashes)]
        first = self.input_sets[0]
        alike = [index for index in range(self.given_sets) if shape_key(self.input_sets[index]) == shape_key(first)]
        most = min(MOST_BYTES // (sum(array.nbytes for array in first.values()) or 1), MOST_REQUESTS)
        # The tools that copy their inputs in for each call time one set.
        return alike[: max(most, 2)] if len(alike) > 1 and not self.spec.timing.with_copies else []

    @property
    def requests(self) -> Sequence[Tensors]:
        """Returns the inputs that the timed calls go through, or none if they all read the first set."""
        return self.mix.requests if self.mix else [self.input_sets[index or 0] for index in self.request_sets]

    def model_for(self, label: str, input_set: int = 0) -> Model:
        return self.other_models.get(label) or self.model_on(self.input_sets[input_set])

    def model_on(self, inputs: Tensors) -> Model:
        return self.folded_models.get(shape_key(inputs), self.model)

    def with_notes(self, *notes: Diagnostic) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def with_titled_set(self, inputs: Tensors, title: str) -> Self:
        untitled = [""] * (len(self.input_sets) - len(self.titles))
        return replace(self, input_sets=(*self.input_sets, inputs), titles=(*self.titles, *untitled, title))

    def with_set(self, inputs: Tensors, detail: str) -> Self:
        """Returns the workload with one more input set. `detail` says what is special about it."""
        return self.with_titled_set(inputs, detail and f"input set {len(self.input_sets) + 1}, {detail}")

    def only(self, inputs: Tensors) -> Self:
        """Returns the workload with these inputs as its one set."""
        plain = replace(self, wide_set=None, large_set=None, resized_sets={}, first_added_set=None, titles=())
        return replace(plain, model=self.model_on(inputs), folded_models={}, input_sets=(inputs,), mix=None)

    def shapes_of(self, inputs: Tensors) -> Shapes:
        given = {name: array.shape for name, array in inputs.items()}
        return self.shapes if given == self.shapes.by_input else resolve_shapes(self.model, ShapeRequest(given))

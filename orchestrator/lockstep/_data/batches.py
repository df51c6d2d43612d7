"""Puts samples into batches of a model's size. Only one batch is in memory at a time."""

import functools
import itertools
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import UsageError
from lockstep._config.specs import CaseSpec
from lockstep._data.encoders import Fitting
from lockstep._data.generate import InputGenerator
from lockstep._data.processors import Processors
from lockstep._data.samples import Sample, Samples
from lockstep._onnx.model import Model
from lockstep._onnx.shapes import Shapes, resolve_shapes
from lockstep_proto._tensors import Array

# This is MMDeploy's seed.
_RESAMPLING_SEED = 1234
_Sizes = tuple[tuple[str, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Batch:
    inputs: Mapping[str, Array]
    # The last batch is filled up with repeats, which are not counted.
    count: int
    labels: Sequence[Any]
    title: str


class Batches:
    def __init__(
        self,
        samples: Samples,
        spec: CaseSpec,
        model: Model,
        folders: Sequence[Path],
        processors: Processors,
        notes: list[Diagnostic],
    ) -> None:
        """Fits the first sample to the model. `folders` are where the model's own configs may lie."""
        self._samples, self._spec, self._model = samples, spec, model
        # Reading more of the data may add to these.
        self.notes = notes
        self.has_labels, self._seen = samples.has_labels, Counter[str]()
        self._where = f"--inputs {spec.inputs.sources[0]}" if isinstance(spec.inputs.sources[0], Path) else "--inputs"
        if not (first := next(samples.read(), None)):
            raise UsageError(f"{self._where} holds no samples")
        fitting = Fitting(samples, spec, model, folders, processors, notes, self._seen)
        self.encoder = encoder = fitting.encoder(first, self._where)
        self._convert = encoder.convert
        self.size = encoder.shapes.by_input[encoder.names[0]][0] if encoder.is_batched else 1
        # The data gives no values for these inputs, so they are generated for each shape.
        self._rest = [one for one in model.inputs if one.name not in encoder.names]
        self._others = functools.lru_cache(1)(self._generated)
        # These are the shapes of the first batch.
        self.shapes = encoder.shapes
        if encoder.keeps_sizes:
            inputs = next(iter(self)).inputs
            self.shapes = self._shapes_with(tuple((name, inputs[name].shape) for name in encoder.names))
        if self._rest:
            notes.append(Note.GENERATED_INPUTS.of(names=[one.name for one in self._rest]))

    def _shapes_with(self, fed: _Sizes) -> Shapes:
        if not self.encoder.keeps_sizes:
            return self.encoder.shapes
        request = self._spec.inputs.shape
        return resolve_shapes(self._model, replace(request, shapes={**request.shapes, **dict(fed)}), self._where)

    def _generated(self, fed: _Sizes) -> Mapping[str, Array]:
        shapes = self._shapes_with(fed)
        return InputGenerator(self._model, self._spec).timed_set(shapes, self._rest) if self._rest else {}

    def _stacked(self, name: str, rows: Sequence[Array]) -> Array:
        """Fills the shorter rows up to the longest."""
        shape = np.max([row.shape for row in rows], 0) if self.encoder.keeps_sizes and len(rows) > 1 else None
        if shape is None:
            return np.stack(rows)
        step = -1 if self.encoder.pads_at_start else 1
        amounts = ([(0, missing)[::step] for missing in shape - row.shape] for row in rows)
        fill = self.encoder.fills.get(name, 0)
        return np.stack([np.pad(row, x, constant_values=fill) for row, x in zip(rows, amounts, strict=True)])

    def _converted(self, samples: Iterator[Sample]) -> Iterator[tuple[Mapping[str, Array], str, Any]]:
        for sample in samples:
            if (row := self._convert(sample)) is None:
                self._seen["unreadable"] += 1
            else:
                self._seen["read"] += 1
                yield row, sample[1], sample[2]

    def _batched(self, rows: Iterator[tuple[Mapping[str, Array], str, Any]]) -> Iterator[Batch]:
        while taken := list(itertools.islice(rows, self.size)):
            filled = [row for row, _, _ in taken] + [taken[-1][0]] * (self.size - len(taken))
            stacked = {name: self._stacked(name, [row[name] for row in filled]) for name in filled[0]}
            fed = stacked if self.encoder.is_batched else filled[0]
            arrays = {**self._others(tuple((name, array.shape) for name, array in fed.items())), **fed}
            inputs = {one.name: arrays[one.name] for one in self._model.inputs}
            title = f"{taken[0][1]} and {len(taken) - 1} more" if len(taken) > 1 else taken[0][1]
            yield Batch(inputs, len(taken), [label for _, _, label in taken], title)

    def __iter__(self) -> Iterator[Batch]:
        self._seen.clear()
        yield from self._batched(self._converted(self._samples.read()))
        if not self._seen["read"]:
            raise UsageError(f"{self._where}: none of its {self._seen['unreadable']} images can be read")

    def only(self, indices: Container[int]) -> Iterator[Batch]:
        """Returns batches of the samples at these places. The others are not decoded."""
        return self._batched(self._converted(x for index, x in enumerate(self._samples.read()) if index in indices))

    def resampled(self, count: int) -> Iterator[Batch]:
        """Returns `count` full batches. Where the samples run out, more are drawn from them, the same each time."""

        def rows() -> Iterator[tuple[Mapping[str, Array], str, Any]]:
            readable = []
            for sample in self._samples.read():
                for row in self._converted(iter([sample])):
                    readable.append(sample)
                    yield row
            missing = count * self.size - len(readable)
            for index in np.random.RandomState(_RESAMPLING_SEED).choice(len(readable), missing):
                self._seen["drawn again"] += 1
                yield self._convert(readable[index]) or {}, readable[index][1], readable[index][2]

        self._seen.clear()
        return itertools.islice(self._batched(rows()), count)

    @property
    def is_whole(self) -> bool:
        """Says whether the last pass took every sample as it is, with none skipped, cut or cropped."""
        return not +self._samples.skipped and {*+self._seen} <= {"read"}

    def summary(self) -> str:
        """Sums up the last pass over the samples."""
        others = {name: count for name, count in self._seen.items() if count and name not in ("read", "unreadable")}
        skipped = +(self._samples.skipped + Counter(unreadable=self._seen["unreadable"]))
        read, kind = self._seen["read"], self._samples.kind
        parts = [f"{read} {kind[:-1] if read == 1 else kind}", *(f"{count} {name}" for name, count in others.items())]
        reasons = ", ".join(f"{count} {why}" for why, count in skipped.items())
        return ", ".join(parts) + (f"; skipped files: {reasons}" if skipped else "")

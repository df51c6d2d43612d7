"""Fits samples to a model and puts them into batches of its size. Only one batch is in memory at a time."""

import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import UsageError
from lockstep._base.text import shape_text
from lockstep._config.preprocessing import Preprocessing
from lockstep._config.specs import CaseSpec, ShapeRequest
from lockstep._data.binding import bind_inputs
from lockstep._data.generate import InputGenerator
from lockstep._data.image_configs import own_preprocessing
from lockstep._data.input_sets import GivenSet
from lockstep._data.processors import Processors
from lockstep._data.samples import Sample, Samples
from lockstep._onnx.model import Model, ModelInput
from lockstep._onnx.shapes import Shapes, expected_text, resolve_shapes
from lockstep_proto._tensors import TEXT, Array

# This is MMDeploy's seed.
_RESAMPLING_SEED = 1234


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
        self._processors = processors
        self._samples, self._spec, self._model = samples, spec, model
        # Reading more of the data may add to these.
        self.notes = notes
        self.has_labels, self._seen = samples.has_labels, Counter[str]()
        self._where = f"--inputs {spec.inputs.sources[0]}" if isinstance(spec.inputs.sources[0], Path) else "--inputs"
        if not (first := next(samples.read(), None)):
            raise UsageError(f"{self._where} holds no samples")
        self._convert: Callable[[Sample], Mapping[str, Array] | None]
        fits = {"images": self._fit_images, "texts": self._fit_texts, "recordings": self._fit_audio}
        fit = fits.get(samples.kind, self._fit_rows)
        self._is_batched = True
        # Rows come in their own size, and so do images that a flag resizes.
        self.chooses_sizes = samples.kind in fits and not spec.inputs.images.size
        self.shapes, fed = fit(first, folders)
        self.size = self.shapes.by_input[fed[0]][0] if self._is_batched else 1
        self._others: Mapping[str, Array] = {}
        if rest := [one for one in model.inputs if one.name not in fed]:
            self._others = InputGenerator(model, spec).timed_set(self.shapes, rest)
            notes.append(Note.GENERATED_INPUTS.of(names=[*self._others]))

    def _fit_images(self, first: Sample, folders: Sequence[Path]) -> tuple[Shapes, list[str]]:
        from lockstep._data.images import decode, image_input

        natural = (first[0].shape[0], first[0].shape[1]) if isinstance(first[0], np.ndarray) else None
        request = self._spec.inputs.shape
        given = self._spec.inputs.images
        if own := self._spec.inputs.config_images:
            config, processor = Preprocessing(**own), None
        else:
            config, processor = own_preprocessing(folders, self._processors, self.notes)
        processor = None if given.size else processor

        def processed(image: Any) -> Array | None:
            return processor(np.asarray(image))["pixel_values"] if processor else None

        readable = filter(None, (decode(source) for source, _, _ in self._samples.read()))
        example = next(readable, None) if processor or (config.keeps_proportions and not given.size) else None
        planes = processed(example) if example else None
        own_size = config.resized(example.height, example.width) if example else None
        own_size = own_size if planes is None else (planes.shape[1], planes.shape[2])
        encoder = image_input(self._model, request, given, config, natural, own_size)
        has_config = config != Preprocessing()
        if processor and planes is not None and planes.shape == (encoder.channels, *encoder.size):
            values = replace(encoder.steps, resize=None, crop=None)
            changed = "" if values.has_values_of(config) else values.describe(encoder.channels)
            name = processor.settings["name"]
            self.notes.append(Note.OWN_PROCESSOR.of(name=name, size=shape_text(encoder.size), steps=changed))
        else:
            processor = None
            self.notes.append(Note.IMAGES.of(steps=encoder.steps.describe(encoder.channels), has_config=has_config))

        def convert(sample: Sample) -> Mapping[str, Array] | None:
            if (image := decode(sample[0])) is None:
                return None
            if (planes := processed(image)) is not None and planes.shape[1:] == encoder.size:
                return {encoder.spec.name: encoder.of_processed(planes, config)}
            is_cropped = config.keeps_proportions and config.resized(image.height, image.width) != encoder.size
            if (processor or is_cropped) and not given.size:
                self._seen[f"cropped against the config, since all must be {shape_text(encoder.size)}"] += 1
            return {encoder.spec.name: encoder.tensor(image)}

        self._convert = convert
        self._is_batched, shape = encoder.is_batched, encoder.shape[0 if encoder.is_batched else 1 :]
        shapes = resolve_shapes(self._model, replace(request, shapes={**request.shapes, encoder.spec.name: shape}))
        if not (has_config or natural or self._spec.inputs.images.size):
            shapes = replace(shapes, guessed=resolve_shapes(self._model, request).guessed)
        return shapes, [encoder.spec.name]

    def _fit_audio(self, _first: Sample, folders: Sequence[Path]) -> tuple[Shapes, list[str]]:
        from lockstep._data.audio import AudioInput, Unreadable

        files = (path for path, _, _ in self._samples.read())
        encoder = AudioInput(self._model, self._spec.inputs.shape, folders, self._processors, files)
        self.notes.append(Note.RECORDINGS.of(steps=encoder.description))

        def convert(sample: Sample) -> Mapping[str, Array] | None:
            try:
                tensors, is_cut = encoder.tensors(sample[0])
            except Unreadable:
                return None
            self._seen[f"cut short at {encoder.seconds:.3g} s"] += is_cut
            return tensors

        self._convert = convert
        self._is_batched = encoder.is_batched
        return encoder.shapes, encoder.names

    def _fit_texts(self, _first: Sample, folders: Sequence[Path]) -> tuple[Shapes, list[str]]:
        from lockstep._data.texts import TextInputs, load_tokenizer

        if strings := next((one for one in self._model.inputs if one.dtype == TEXT), None):
            return self._fit_strings(strings)
        shapes = resolve_shapes(self._model, self._spec.inputs.shape)
        tokenizer = self._spec.inputs.tokenizer
        encoder = TextInputs(self._model, shapes, lambda: load_tokenizer(tokenizer, folders, self._processors))

        def convert(sample: Sample) -> Mapping[str, Array]:
            tensors, is_cut = encoder.tensors(sample[0])
            self._seen[f"cut short at {encoder.length} tokens"] += is_cut
            return tensors

        self._convert = convert
        return shapes, encoder.names

    def _fit_strings(self, spec: ModelInput) -> tuple[Shapes, list[str]]:
        """Gives each text as it is to a model that does its own tokenizing."""
        if not spec.dims or any(size != 1 for size in spec.dims[1:]):
            raise UsageError(
                f"--inputs have one text a sample, but the model takes {spec.name!r} as {expected_text(spec)}"
            )
        size = self._spec.inputs.shape.batch_size or (spec.dims[0] if isinstance(spec.dims[0], int) else 1)
        shape = (size, *[1] * (len(spec.dims) - 1))
        self._convert = lambda sample: {spec.name: np.full(shape[1:], sample[0], TEXT)}
        self.chooses_sizes = False
        return resolve_shapes(self._model, ShapeRequest({spec.name: shape}, self._spec.inputs.shape.dims)), [spec.name]

    def _fit_rows(self, first: Sample, _folders: Sequence[Path]) -> tuple[Shapes, list[str]]:
        def convert(sample: Sample) -> Mapping[str, Array]:
            row = bind_inputs(GivenSet(sample[1], sample[0]), self._model, self.notes)
            if [x.shape for x in row.values()] != [x.shape for x in example.values()]:
                raise UsageError(f"--inputs {sample[1]} has another shape than the first row")
            return row

        example, self._convert = bind_inputs(GivenSet(first[1], first[0]), self._model, self.notes), convert
        fixed = next((one.dims[0] for one in self._model.inputs if one.dims and isinstance(one.dims[0], int)), 1)
        size = self._spec.inputs.shape.batch_size or fixed
        shapes = {name: (size, *row.shape) for name, row in example.items()}
        request = ShapeRequest(shapes, self._spec.inputs.shape.dims)
        return resolve_shapes(self._model, request, self._where), [*example]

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
            stacked = {name: np.stack([row[name] for row in filled]) for name in filled[0]}
            arrays = {**self._others, **(stacked if self._is_batched else filled[0])}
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

    def summary(self) -> str:
        """Sums up the last pass over the samples."""
        others = {name: count for name, count in self._seen.items() if count and name not in ("read", "unreadable")}
        skipped = +(self._samples.skipped + Counter(unreadable=self._seen["unreadable"]))
        read, kind = self._seen["read"], self._samples.kind
        parts = [f"{read} {kind[:-1] if read == 1 else kind}", *(f"{count} {name}" for name, count in others.items())]
        reasons = ", ".join(f"{count} {why}" for why, count in skipped.items())
        return ", ".join(parts) + (f"; skipped files: {reasons}" if skipped else "")

"""Works out how each kind of sample becomes a row of a model's inputs."""

import functools
import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import UsageError
from lockstep._base.text import shape_text
from lockstep._config.preprocessing import Preprocessing
from lockstep._config.specs import CaseSpec, ShapeRequest
from lockstep._data.binding import bind_inputs
from lockstep._data.image_configs import own_preprocessing
from lockstep._data.input_sets import GivenSet
from lockstep._data.processors import Processors
from lockstep._data.samples import Sample, Samples
from lockstep._onnx.model import Model, ModelInput
from lockstep._onnx.shapes import Shapes, expected_text, is_open, resolve_shapes
from lockstep_proto._tensors import TEXT, Array

# Images keep their own sizes if this many of the first differ.
_IMAGES_LOOKED_AT = 32
# No config says how to shrink a larger photo, and no model is deployed on one as it is.
_MOST_PIXELS = 1920 * 1200
_SETTINGS = "preprocessing.json"


@dataclass(frozen=True)
class Encoder:
    # This gives None for a sample that cannot be read.
    convert: Callable[[Sample], Mapping[str, Array] | None]
    # These are the shapes of a batch, unless each row keeps its own size.
    shapes: Shapes
    # The samples fill these inputs.
    names: Sequence[str]
    is_batched: bool = True
    # The size is Lockstep's choice, where rows and images that a flag resizes come with their own.
    chooses_sizes: bool = True
    keeps_sizes: bool = False
    # A row's last axis is a length, which `length_limits` applies to.
    has_lengths: bool = False
    # A batch of unequal rows is filled up with these, by input, and otherwise with zeros.
    fills: Mapping[str, int] = field(default_factory=dict)
    pads_at_start: bool = False
    # An export needs these to make such inputs itself. They are keyed by the file's name.
    files: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Fitting:
    """Makes the encoder for some samples. `folders` are where the model's own configs may lie."""

    samples: Samples
    spec: CaseSpec
    model: Model
    folders: Sequence[Path]
    processors: Processors
    notes: list[Diagnostic]
    # The encoder counts here what it has had to do to a sample.
    seen: Counter[str]

    def encoder(self, first: Sample, where: str) -> Encoder:
        if self.samples.kind == "rows":
            return self._of_rows(first, where)
        if self.samples.kind == "images":
            return self._of_images(first)
        return self._of_texts() if self.samples.kind == "texts" else self._of_recordings()

    def _of_images(self, first: Sample) -> Encoder:
        from lockstep._data.images import decode, image_input

        natural = (first[0].shape[0], first[0].shape[1]) if isinstance(first[0], np.ndarray) else None
        request = self.spec.inputs.shape
        given = self.spec.inputs.images
        if own := self.spec.inputs.config_images:
            config, processor = Preprocessing(**own), None
        else:
            config, processor = own_preprocessing(self.folders, self.processors, self.notes)
        processor = None if given.size else processor

        def processed(image: Any) -> Array | None:
            return processor(np.asarray(image))["pixel_values"] if processor else None

        def size_of(image: Any, planes: Array | None) -> tuple[int, int]:
            return config.resized(image.height, image.width) if planes is None else (planes.shape[1], planes.shape[2])

        readable = filter(None, (decode(source) for source, _, _ in self.samples.read()))
        example = next(readable, None) if processor or (config.keeps_proportions and not given.size) else None
        planes = processed(example) if example else None
        own_size = size_of(example, planes) if example else None
        usual = image_input(self.model, request, given, config, natural, own_size)
        has_config = config != Preprocessing()
        is_processed = bool(processor and planes is not None and planes.shape == (usual.channels, *usual.size))
        name = processor.settings["name"] if processor else ""
        processor = processor if is_processed else None
        keeps_sizes = self.spec.inputs.keeps_sizes and usual.takes_any_size and usual.shape[0] == 1 and not given.size
        if keeps_sizes := keeps_sizes and not natural and bool(example or not config.size):
            sizes = {size_of(image, processed(image)) for image in itertools.islice(readable, _IMAGES_LOOKED_AT)}
            sizes |= {own_size} if own_size else set()
            keeps_sizes = len(sizes) > 1 and bool(example or max(map(math.prod, sizes)) <= _MOST_PIXELS)
        if is_processed:
            values = replace(usual.steps, resize=None, crop=None)
            changed = "" if values.has_values_of(config) else values.describe(usual.channels)
            size = "each its own size" if keeps_sizes else shape_text(usual.size)
            self.notes.append(Note.OWN_PROCESSOR.of(name=name, size=size, steps=changed))
        steps = usual.steps if example or not keeps_sizes else replace(usual.steps, resize=None, crop=None)
        if not is_processed:
            self.notes.append(Note.IMAGES.of(steps=steps.describe(usual.channels), has_config=has_config))

        @functools.cache
        def input_for(size: tuple[int, int]) -> Any:
            return image_input(self.model, request, given, config, size, size if example else None)

        def convert(sample: Sample) -> Mapping[str, Array] | None:
            if (image := decode(sample[0])) is None:
                return None
            planes = processed(image)
            encoder = input_for(size_of(image, planes)) if keeps_sizes else usual
            if planes is not None and planes.shape[1:] == encoder.size:
                return {encoder.spec.name: encoder.of_processed(planes, config)}
            is_cropped = config.keeps_proportions and config.resized(image.height, image.width) != encoder.size
            if (processor or is_cropped) and not given.size:
                self.seen[f"cropped against the config, since all must be {shape_text(encoder.size)}"] += 1
            return {encoder.spec.name: encoder.tensor(image)}

        shape = usual.shape[0 if usual.is_batched else 1 :]
        shapes = resolve_shapes(self.model, replace(request, shapes={**request.shapes, usual.spec.name: shape}))
        if not (has_config or natural or given.size):
            shapes = replace(shapes, guessed=resolve_shapes(self.model, request).guessed)
        settings = {"input": usual.spec.name, "channels_last": usual.has_channels_last, **asdict(steps)}
        files = {_SETTINGS: json.dumps({**settings, "processor": name if is_processed else None}, indent=1)}
        return Encoder(convert, shapes, [usual.spec.name], usual.is_batched, not given.size, keeps_sizes, files=files)

    def _of_recordings(self) -> Encoder:
        from lockstep._data.audio import AudioInput, Unreadable

        paths = (path for path, _, _ in self.samples.read())
        audio = AudioInput(self.model, self.spec.inputs.shape, self.folders, self.processors, paths)
        if keeps_sizes := self.spec.inputs.keeps_sizes and audio.takes_any_length:
            audio.keep_lengths(self.spec.inputs.length_limits if audio.is_waveform else None)
        self.notes.append(Note.RECORDINGS.of(steps=audio.description))

        def convert(sample: Sample) -> Mapping[str, Array] | None:
            try:
                tensors, is_cut = audio.tensors(sample[0])
            except Unreadable:
                return None
            self.seen[f"cut short at {audio.seconds:.3g} s"] += is_cut
            return tensors

        found = Encoder(convert, audio.shapes, audio.names, audio.is_batched, keeps_sizes=keeps_sizes)
        return replace(found, has_lengths=audio.is_waveform, files={_SETTINGS: json.dumps(audio.settings, indent=1)})

    def _of_texts(self) -> Encoder:
        from lockstep._data.texts import TextInputs, load_tokenizer, most_tokens

        if strings := next((one for one in self.model.inputs if one.dtype == TEXT), None):
            return self._of_strings(strings)
        wanted = self.spec.inputs
        shapes = resolve_shapes(self.model, wanted.shape)
        text = TextInputs(self.model, shapes, lambda: load_tokenizer(wanted.tokenizer, self.folders, self.processors))
        if keeps_sizes := wanted.keeps_sizes and text.takes_any_length(wanted.shape):
            limits, most = wanted.length_limits, most_tokens(self.folders)
            text.limit_to(min(limits.low, most) if limits else 1, min(limits.high, most) if limits else most)

        def convert(sample: Sample) -> Mapping[str, Array]:
            tensors, is_cut = text.tensors(sample[0])
            self.seen[f"cut short at {text.length} tokens"] += is_cut
            return tensors

        found = Encoder(convert, shapes, text.names, keeps_sizes=keeps_sizes, has_lengths=True, fills=text.fills)
        return replace(found, pads_at_start=text.pads_at_start, files={"tokenizer.json": text.tokenizer_json})

    def _of_strings(self, spec: ModelInput) -> Encoder:
        """Gives each text as it is to a model that does its own tokenizing."""
        if not spec.dims or any(size != 1 for size in spec.dims[1:]):
            raise UsageError(
                f"--inputs have one text a sample, but the model takes {spec.name!r} as {expected_text(spec)}"
            )
        size = self.spec.inputs.shape.batch_size or (spec.dims[0] if isinstance(spec.dims[0], int) else 1)
        shape = (size, *[1] * (len(spec.dims) - 1))
        shapes = resolve_shapes(self.model, ShapeRequest({spec.name: shape}, self.spec.inputs.shape.dims))
        return Encoder(lambda x: {spec.name: np.full(shape[1:], x[0], TEXT)}, shapes, [spec.name], chooses_sizes=False)

    def _of_rows(self, first: Sample, where: str) -> Encoder:
        request = self.spec.inputs.shape
        example = bind_inputs(GivenSet(first[1], first[0]), self.model, self.notes)
        fixed = next((one.dims[0] for one in self.model.inputs if one.dims and isinstance(one.dims[0], int)), 1)
        size = request.batch_size or fixed
        has_open_axis = any(
            is_open(x, axis, request) for x in self.model.inputs for axis in range(1, len(x.dims or ()))
        )
        # Nothing says what such rows could be filled up with, so unequal ones cannot share a batch.
        keeps_sizes = self.spec.inputs.keeps_sizes and has_open_axis and size == 1

        def convert(sample: Sample) -> Mapping[str, Array]:
            row = bind_inputs(GivenSet(sample[1], sample[0]), self.model, self.notes)
            if not keeps_sizes and [x.shape for x in row.values()] != [x.shape for x in example.values()]:
                raise UsageError(f"--inputs {sample[1]} has another shape than the first row")
            return row

        given = ShapeRequest({name: (size, *row.shape) for name, row in example.items()}, request.dims)
        shapes = resolve_shapes(self.model, given, where)
        return Encoder(convert, shapes, [*example], chooses_sizes=False, keeps_sizes=keeps_sizes)

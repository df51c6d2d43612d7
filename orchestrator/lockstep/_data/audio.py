"""Turns a recording into a model's input: a waveform, or what the model's own feature extractor makes of it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
from scipy import signal

from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.text_files import read_config
from lockstep._config.specs import ShapeRequest
from lockstep._config.values import SizeRange
from lockstep._data.processors import PROCESSOR_FILES, Processor, Processors, files_in
from lockstep._onnx.model import Model, ModelInput
from lockstep._onnx.shapes import axis_name, expected_text, is_open, resolve_shapes
from lockstep_proto._tensors import Array, Tensors

_USUAL_RATE = 16000
# Where all recordings must have one length, that is the length of the first, up to this.
_LONGEST_S = 30
_PLAIN = "input_values"


class Unreadable(UsageError):
    """Reports a recording that is damaged, empty or of a kind that cannot be decoded."""


def read_audio(path: Path, rate: int) -> Array:
    """Returns one channel at this sampling rate, with values from -1 to 1."""
    try:
        with path.open("rb") as file:
            channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        fault = f"is damaged, or is no WAV, FLAC, MP3, Ogg or AIFF file: {error.error_string}"
        raise Unreadable(f"--inputs {path} {fault}") from error
    if not len(channels):
        raise Unreadable(f"--inputs {path} holds no sound")
    return np.asarray(signal.resample_poly(channels.mean(axis=1), rate, own_rate))


def _first_readable(files: Iterable[Path], rate: int) -> Array:
    faults = []
    for path in files:
        try:
            return read_audio(path, rate)
        except Unreadable as fault:
            faults.append(fault)
    raise faults[0]


def _own_processor(folders: Sequence[Path], processors: Processors) -> tuple[Processor | None, int]:
    """Returns the model's feature extractor if it has one, and its sampling rate."""
    nested = read_config(folders, "processor_config.json")
    config = nested.get("feature_extractor") or nested.get("audio_processor")
    config = config or read_config(folders, "preprocessor_config.json")
    name = config.get("feature_extractor_type") or ("Wav2Vec2FeatureExtractor" if config.get("do_normalize") else "")
    if not name:
        return None, int(config.get("sampling_rate", _USUAL_RATE))
    try:
        processor = processors.open(name, files_in(folders, PROCESSOR_FILES), np.zeros(_USUAL_RATE, np.float32))
    except BackendFailure as failure:
        if failure.status != "unsupported":
            raise
        raise UsageError(
            f"the model's {name} does not run, so pass its features as tensors: {failure.message}"
        ) from failure
    return processor, int(processor.settings["rate"])


def _takes(spec: ModelInput, example: Array) -> bool:
    """Says whether an input has the example's axes, behind those of a batch and of one channel."""
    extra = len(spec.dims or ()) - example.ndim
    return spec.dtype[0] == "f" and (extra in (0, 1) or (extra == 2 and spec.dims is not None and spec.dims[1] == 1))


def _fitted(values: Array, shape: Sequence[int]) -> Array:
    """Cuts the values to the last axes of a shape, or pads them with zeros."""
    fitted = np.zeros(shape[-values.ndim :], values.dtype)
    common = tuple(slice(min(sizes)) for sizes in zip(values.shape, fitted.shape, strict=True))
    fitted[common] = values[common]
    return fitted.reshape(shape)


class AudioInput:
    """Describes the inputs that take audio, and turns a recording into their tensors."""

    def __init__(
        self,
        model: Model,
        request: ShapeRequest,
        folders: Sequence[Path],
        processors: Processors,
        files: Iterable[Path],
    ) -> None:
        self._processor, self._rate = _own_processor(folders, processors)
        self._main = self._processor.settings["main"] if self._processor else _PLAIN
        first = _first_readable(files, self._rate)[: _LONGEST_S * self._rate]
        features = self._features(first)
        able = [spec for spec in model.inputs if _takes(spec, features[self._main])]
        if not able:
            takes = ", ".join(f"{one.name!r} as {expected_text(one)}" for one in model.inputs) or "nothing"
            raise UsageError(
                f"--inputs are audio, but the model takes {takes}, and no waveform: pass its features as tensors"
            )
        main = next((spec for spec in able if spec.name == self._main), able[0])
        # These are keyed by the feature's name. The others are such as a mask.
        self._specs = {self._main: main}
        self._specs |= {
            x.name: x for x in model.inputs if x is not main and x.name in features and features[x.name].ndim
        }
        self.names = [spec.name for spec in self._specs.values()]
        self.is_batched = len(main.dims or ()) > features[self._main].ndim
        guesses = {
            axis_name(spec, len(spec.dims) - 1 - back): size
            for name, spec in self._specs.items()
            if spec.dims
            for back, size in enumerate(features[name].shape[::-1][: len(spec.dims)])
        }
        self.shapes = resolve_shapes(model, replace(request, guesses={**guesses, **request.guesses}))
        self.is_waveform = features[self._main].shape == first.shape
        self._samples = self.shapes.by_input[main.name][-1] if self.is_waveform else _LONGEST_S * self._rate
        self.seconds = self._samples / self._rate
        rank = len(main.dims or ())
        self.takes_any_length = any(
            is_open(main, axis, request) for axis in range(rank - features[self._main].ndim, rank)
        )
        # These are set once each recording keeps its own length.
        self._limits: tuple[int, int | None] | None = None

    def keep_lengths(self, limits: SizeRange | None) -> None:
        self._limits = (limits.low, limits.high) if limits else (1, None)
        self.seconds = limits.high / self._rate if limits else math.inf

    def _features(self, waveform: Array) -> Tensors:
        return self._processor(waveform) if self._processor else {_PLAIN: waveform}

    @property
    def description(self) -> str:
        steps = f"mixed to one channel at {self._rate} Hz"
        steps += "" if self._limits else f", cut or padded to {self.seconds:.3g} s"
        return steps + (f", and given to the model's own {self._processor.settings['name']}" if self._processor else "")

    @property
    def settings(self) -> dict[str, object]:
        return {
            "sampling_rate": self._rate,
            "channels": 1,
            "processor": self._processor and self._processor.settings["name"],
        }

    def _of_own_length(self, whole: Array, shortest: int, longest: int | None) -> tuple[Tensors, bool]:
        features, inputs = self._features(whole[:longest]), {}
        for name, spec in self._specs.items():
            values = features[name]
            ones = self.shapes.by_input[spec.name][self.is_batched : -values.ndim]
            shape = (*ones, *values.shape[:-1], max(values.shape[-1], shortest))
            inputs[spec.name] = _fitted(values, shape).astype(spec.dtype)
        return inputs, len(whole) > (longest or math.inf)

    def tensors(self, path: Path) -> tuple[Tensors, bool]:
        """Returns the inputs for a recording, and whether it was cut short."""
        whole = read_audio(path, self._rate)
        if self._limits:
            return self._of_own_length(whole, *self._limits)
        features = self._features(whole[: self._samples])
        shapes = {name: self.shapes.by_input[spec.name][self.is_batched :] for name, spec in self._specs.items()}
        inputs = {
            spec.name: _fitted(features[name], shapes[name]).astype(spec.dtype) for name, spec in self._specs.items()
        }
        return inputs, len(whole) > self._samples or features[self._main].size > np.prod(shapes[self._main]).item()

"""Turns a recording into a model's input: a waveform, or Whisper's spectrogram."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from scipy import signal

from lockstep._base.errors import UsageError
from lockstep._base.text_files import read_config
from lockstep._config.specs import ShapeRequest
from lockstep._onnx.model import Model
from lockstep._onnx.shapes import axis_name, expected_text, is_symbol, resolve_shapes
from lockstep_proto._tensors import Array

_USUAL_RATE = 16000
# A model that takes any length gets that of the first recording, up to this.
_LONGEST_S = 30


def read_audio(path: Path, rate: int) -> Array:
    """Returns one channel at this sampling rate, with values from -1 to 1."""
    try:
        with path.open("rb") as file:
            channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise UsageError(f"--inputs {path} is no WAV or FLAC file, or is damaged: {error.error_string}") from error
    if not len(channels):
        raise UsageError(f"--inputs {path} holds no sound")
    return np.asarray(signal.resample_poly(channels.mean(axis=1), rate, own_rate))


def _mel_filters(count: int, window: int, rate: int) -> Array:
    """Returns triangles of equal area on Slaney's mel scale, which is linear up to 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(rate / 2000) / step, count + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    bins = np.fft.rfftfreq(window, 1 / rate)
    triangles = [np.interp(bins, edges[index : index + 3], [0, 1, 0]) for index in range(count)]
    return np.asarray(np.array(triangles) * 2 / (edges[2:] - edges[:-2])[:, None])


def log_mel(waveform: Array, bands: int, window: int, hop: int, rate: int) -> Array:
    """Returns Whisper's features, with one frame for each `hop` samples."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(waveform, window // 2, "reflect"), window)[::hop][:-1]
    power = np.abs(np.fft.rfft(frames * signal.get_window("hann", window))) ** 2
    levels = np.log10(np.maximum(_mel_filters(bands, window, rate) @ power.T, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4)


class AudioInput:
    """Describes the input that takes audio, and turns a recording into its tensor."""

    def __init__(self, model: Model, request: ShapeRequest, folders: Sequence[Path], first: Path) -> None:
        nested = read_config(folders, "processor_config.json").get("feature_extractor")
        self._config: Mapping[str, Any] = nested or read_config(folders, "preprocessor_config.json")
        self._rate = int(self._config.get("sampling_rate", _USUAL_RATE))
        self._is_whisper = self._config.get("feature_extractor_type") == "WhisperFeatureExtractor"
        self._hop = int(self._config.get("hop_length", 160)) if self._is_whisper else 1
        spec = next((one for one in model.inputs if one.dtype[0] == "f" and 1 <= len(one.dims or ()) <= 3), None)
        if not spec or not spec.dims or (len(spec.dims) == 3 and spec.dims[1] != 1 and not self._is_whisper):
            takes = ", ".join(f"{one.name!r} as {expected_text(one)}" for one in model.inputs) or "nothing"
            raise UsageError(
                f"--inputs are audio, but the model takes {takes}, and no waveform: pass its features as tensors"
            )
        self.spec, self.is_batched = spec, len(spec.dims) > 1
        natural = _LONGEST_S * self._rate
        natural = natural if self._is_whisper else min(len(read_audio(first, self._rate)), natural)
        guesses = {axis_name(spec, len(spec.dims) - 1): natural // self._hop}
        if self._is_whisper and isinstance(bands := spec.dims[-2], str):
            guesses[bands if is_symbol(bands) else f"{spec.name}[1]"] = int(self._config.get("feature_size", 80))
        self.shapes = resolve_shapes(model, replace(request, guesses={**guesses, **request.guesses}))
        self._shape = self.shapes.by_input[spec.name][self.is_batched :]
        self._samples = self._shape[-1] * self._hop
        self.seconds = self._samples / self._rate

    @property
    def description(self) -> str:
        steps = f"mixed to one channel at {self._rate} Hz, cut or padded to {self.seconds:.3g} s"
        steps += ", normalised" if self._config.get("do_normalize") else ""
        return steps + (", and turned into a log-mel spectrogram" if self._is_whisper else "")

    def tensor(self, path: Path) -> tuple[Array, bool]:
        """Returns the input for a recording, and whether it was cut short."""
        whole = read_audio(path, self._rate)
        values = whole[: self._samples]
        if self._config.get("do_normalize"):
            values = (values - values.mean()) / np.sqrt(values.var() + 1e-7)
        values = np.pad(values, (0, self._samples - len(values)))
        if self._is_whisper:
            values = log_mel(values, self._shape[0], int(self._config.get("n_fft", 400)), self._hop, self._rate)
        return values.reshape(self._shape).astype(self.spec.dtype), len(whole) > self._samples

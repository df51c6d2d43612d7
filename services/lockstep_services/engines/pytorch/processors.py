"""Runs a model's own image processor or audio feature extractor, as transformers and timm define them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image

from lockstep_services.engine_api import Array, Build, Job, Runner, refusing

# Code that comes with a model is never run.
LOCAL = {"trust_remote_code": False, "local_files_only": True}
_PROBE_SIDE = 1024


class ImageProcessor:
    def __init__(self, folder: Path) -> None:
        config = folder / "config.json"
        if config.exists() and (timm := json.loads(config.read_bytes()).get("pretrained_cfg")):
            self._inner = transformers.TimmWrapperImageProcessor(timm)
        else:
            self._inner = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **LOCAL)
        self._timm = getattr(self._inner, "data_config", {})
        mean = self._timm.get("mean") or getattr(self._inner, "image_mean", None)
        self._mode = "L" if isinstance(mean, list | tuple) and len(mean) == 1 else "RGB"

    def __call__(self, pixels: Array) -> dict[str, Array]:
        image = Image.fromarray(pixels).convert(self._mode)
        values = self._inner(image, return_tensors="pt")["pixel_values"]
        if values.ndim != 4 or len(values) != 1:
            raise ValueError(f"it turns an image into a tensor of shape {[*values.shape]}, and not into one image")
        return {"pixel_values": values[0].float().numpy()}

    def _of_colour(self, colour: Any, shape: tuple[int, int] = (_PROBE_SIDE, _PROBE_SIDE)) -> Array:
        return self(np.full((*shape, 3), colour, np.uint8))["pixel_values"].astype(np.float64)

    def square_size(self) -> tuple[int, ...]:
        """Returns the height and the width that a square image ends up with."""
        return self._of_colour(0).shape[1:]

    def _values(self) -> dict[str, Any]:
        """Measures how pixels become numbers."""
        black, white, red = (
            x[:, x.shape[1] // 2, x.shape[2] // 2] for x in map(self._of_colour, (0, 255, (255, 0, 0)))
        )
        rescales = getattr(self._inner, "do_rescale", True)
        level = round(255 * getattr(self._inner, "rescale_factor", 1 / 255), 6) if rescales else 255
        std = level / (white - black)
        order = "bgr" if np.argmax(red - black) else "rgb"
        return {
            "white": level,
            "mean": (-black * std).round(6).tolist(),
            "std": std.round(6).tolist(),
            "channel_order": order,
        }

    def _geometry(self) -> dict[str, Any]:
        """Measures how an image is resized, by how large a square in the middle of a wide one comes out."""
        side = _PROBE_SIDE
        pixels = np.full((side, 2 * side, 3), 64, np.uint8)
        dark, light = (self._of_colour(level, (side, 2 * side))[0] for level in (64, 192))
        pixels[side // 4 : -side // 4, 3 * side // 4 : -3 * side // 4] = 192
        row, column = dark.shape[0] // 2, dark.shape[1] // 2
        square = (self(pixels)["pixel_values"][0] - dark) / (light - dark)[row, column]
        height, width = round(2 * square[:, column].sum()), round(4 * square[row].sum())
        if dark.shape != (size := self.square_size()):  # It keeps an image's proportions, and crops nothing.
            longest = getattr(getattr(self._inner, "size", None), "longest_edge", None)
            return {"resize": [] if size[0] == side else [size[0]], "longest_side": longest}
        if abs(width - 2 * height) < height / 4:
            return {"resize": [max(height, *size)], "crop": size}
        return {"resize": [max(height, size[0]), max(width, size[1])], "crop": size}

    def settings(self) -> dict[str, Any]:
        """Returns the plain steps that come nearest to this processor, for the user's flags to change."""
        resample = getattr(self._inner, "resample", None)
        if self._timm:
            resample = Image.Resampling[self._timm["interpolation"].upper()]
        steps = {**self._values(), **self._geometry(), "filter": None if resample is None else int(resample)}
        return {"name": type(self._inner).__name__.removesuffix("Pil"), "steps": steps}


class AudioProcessor:
    def __init__(self, folder: Path, name: str) -> None:
        self._inner = getattr(transformers, name).from_pretrained(folder, local_files_only=True)

    def __call__(self, waveform: Array) -> dict[str, Array]:
        features = self._inner(waveform, sampling_rate=self._inner.sampling_rate, return_tensors="np")
        return {name: np.asarray(batch[0]) for name, batch in features.items()}

    def settings(self) -> dict[str, Any]:
        inner = self._inner
        return {"name": type(inner).__name__, "rate": inner.sampling_rate, "main": inner.model_input_names[0]}


class ProcessorRunner(Runner):
    """Takes one sample of any size as its input."""

    def __init__(self, job: Job) -> None:
        folder = job.model.parent
        name = job.settings["processor"]
        with refusing("transformers cannot use it"):
            self._processor = ImageProcessor(folder) if name == "images" else AudioProcessor(folder, name)
            self.build = Build({"settings": json.dumps(self._processor.settings())}, any_shape=True)
        self._outputs: dict[str, Array] = {}

    def load(self, inputs: Mapping[str, Array]) -> None:
        self._sample = inputs["sample"]

    def run(self) -> None:
        self._outputs = self._processor(self._sample)

    def outputs(self) -> dict[str, Array]:
        return self._outputs

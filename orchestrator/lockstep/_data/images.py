"""Turns an image of any kind into a model's input."""

import io
import math
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lockstep._base.errors import UsageError
from lockstep._base.text import shape_text
from lockstep._config.preprocessing import Preprocessing
from lockstep._config.specs import ShapeRequest
from lockstep._data.opencv_resize import resized_as_opencv
from lockstep._onnx.model import Model, ModelInput
from lockstep._onnx.shapes import expected_text, is_open, resolve_shapes
from lockstep_proto._tensors import Array

# Pillow reads more, and some of those by running other programs.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP", "GIF", "JPEG2000")


def decode(source: Path | bytes | Array) -> Image.Image | None:
    """Returns the image upright and with 8 bits a channel, or None if it cannot be read."""
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS) as opened,
        ):
            image = ImageOps.exif_transpose(opened)
            if image.mode[0] in "IF":  # Pillow's own conversion clips at 255.
                values = np.asarray(image, np.float64)
                white = 65535 if image.mode != "F" or values.max() > 255 else 255 if values.max() > 1 else 1
                return Image.fromarray(np.round(np.clip(values / white, 0, 1) * 255).astype(np.uint8))
            return image if image.mode in ("L", "RGB") else image.convert("RGBA").convert("RGB")
    except Exception:  # Pillow's decoders raise many kinds.
        return None


@dataclass(frozen=True)
class ImageInput:
    """Describes the input that takes images, and turns an image into its tensor."""

    spec: ModelInput
    # This includes the batch axis.
    shape: tuple[int, ...]
    channels: int
    size: tuple[int, int]
    has_channels_last: bool
    steps: Preprocessing
    # This is False where the model takes one image, with no axis for a batch.
    is_batched: bool
    # Neither the model nor the user has fixed the height and the width.
    takes_any_size: bool

    def tensor(self, image: Image.Image) -> Array:
        steps, (height, width) = self.steps, self.size
        image = image.convert("L" if self.channels == 1 else "RGB")
        if steps.centre_share:
            side = steps.centre_share * min(image.size)
            left, top = (round((length - side) / 2) for length in image.size)
            image = image.crop((left, top, int(left + side - 1) + 1, int(top + side - 1) + 1))
        target = steps.resized(image.height, image.width)
        if steps.keeps_proportions and target != self.size:  # It is made to cover the input, and is then cropped.
            scale = max(height / image.height, width / image.width)
            target = (max(round(image.height * scale), height), max(round(image.width * scale), width))
        kind = Image.Resampling.BILINEAR if steps.filter is None else steps.filter
        image = resized_as_opencv(image, target, kind) if steps.resizes_as_opencv else image.resize(target[::-1], kind)
        margins = image.width - width, image.height - height
        left, top = (round(margin / 2) if steps.crops_as_mmcv else margin // 2 for margin in margins)
        pixels = np.asarray(image.crop((left, top, left + width, top + height))).reshape(height, width, self.channels)
        return self._of_pixels(pixels)

    def _of_pixels(self, pixels: Array) -> Array:
        steps = self.steps
        pixels = pixels[..., ::-1] if steps.channel_order == "bgr" else pixels
        if np.dtype(self.spec.dtype).kind == "f":
            pixels = (pixels * ((steps.white or 1) / 255) - (steps.mean or 0)) / (steps.std or 1)
        return self._laid_out(pixels)

    def _laid_out(self, values: Array) -> Array:
        values = values if self.has_channels_last else values.transpose(2, 0, 1)
        return values.reshape(self.shape[1:]).astype(self.spec.dtype)

    def of_processed(self, planes: Array, own: Preprocessing) -> Array:
        """Returns the tensor for what a processor with these steps has given. Flags may ask for other values."""
        values = planes.transpose(1, 2, 0)
        if self.steps.has_values_of(own):
            return self._laid_out(values)
        pixels = np.round((values * (own.std or 1) + (own.mean or 0)) * 255 / (own.white or 1)).clip(0, 255)
        return self._of_pixels(pixels[..., ::-1] if own.channel_order == "bgr" else pixels)


def _image_spec(model: Model) -> ModelInput:
    candidates = [spec for spec in model.inputs if spec.dtype[0] == "f" or spec.dtype in ("uint8", "int32", "int64")]
    only_candidate = candidates[0] if len(candidates) == 1 else None
    spec = next((one for one in candidates if len(one.dims or ()) == 4), only_candidate)
    if not spec or (spec.dims is not None and len(spec.dims) not in (2, 3, 4)):
        takes = ", ".join(f"{one.name!r} as {expected_text(one)}" for one in model.inputs) or "nothing"
        raise UsageError(f"--inputs are images, but the model takes {takes}")
    return spec


def image_input(
    model: Model,
    request: ShapeRequest,
    given: Preprocessing,
    config: Preprocessing,
    natural: tuple[int, int] | None,
    own_size: tuple[int, int] | None,
) -> ImageInput:
    """Works out how images are fitted to the model. `natural` is the size that all of them have, if they do.

    `own_size` is what the model's own steps make of the first image, where those decide.
    """
    spec = _image_spec(model)
    shape = list(resolve_shapes(model, request).by_input[spec.name])
    # An axis of three means the planes of one image, as a detector takes it, and not a batch of three grey ones.
    is_batched = not (len(shape) == 3 and spec.dims and 3 in (spec.dims[0], spec.dims[2]))
    dims = spec.dims if is_batched else (1, *(spec.dims or ()))
    shape = shape if is_batched else [1, *shape]
    is_last = len(shape) == 4 and shape[3] in (1, 3) and shape[1] not in (1, 3)
    channels = shape[3 if is_last else 1] if len(shape) == 4 else 1
    axes = [1, 2] if is_last else [len(shape) - 2, len(shape) - 1]
    wanted = own_size or given.over(config).size or natural
    uncropped = own_size if config.keeps_proportions else None
    if len(shape) == 2:  # The image is flattened.
        side = math.isqrt(shape[1])
        size = wanted or (side, side)
        channels = shape[1] // math.prod(size) if shape[1] % math.prod(size) == 0 else 0
    else:
        for axis, side in zip(axes, wanted or (), strict=False):
            dim = dims[axis] if dims else 0
            if isinstance(dim, str) and dim not in request.dims and spec.name not in request.shapes:
                shape[axis] = side
        size = (shape[axes[0]], shape[axes[1]])
    if channels not in (1, 3):
        raise UsageError(f"--inputs are images, but the model takes {spec.name!r} as {expected_text(spec)}")
    if given.crop not in (None, size) or (not given.crop and len(given.resize or ()) == 2 and given.size != size):
        asked = shape_text(given.size or ())
        raise UsageError(f"--resize and --crop give {asked}, but the model takes {expected_text(spec)}")
    steps = given.over(config if uncropped == size else config.scaled_to(size))
    if not steps.resize:
        steps = replace(steps, resize=(max(size),) if steps.crop else size)
    if steps.resize != size and uncropped != size:
        steps = replace(steps, crop=size)
    if steps.resize and steps.crop and (steps.resize[0] < size[0] or steps.resize[-1] < size[1]):
        resized = shape_text(steps.resize)
        raise UsageError(f"--resize {resized} is smaller than the {shape_text(size)} that the model takes")
    if any(len(figures) not in (1, channels) for figures in (steps.mean, steps.std) if figures):
        raise UsageError(f"--mean and --std take one number, or one for each of the model's {channels} channels")
    if spec.dtype[0] != "f":
        if given.mean or given.std or given.white:
            fault = f"the model takes {spec.name!r} as {spec.dtype}"
            raise UsageError(f"{fault}, so --mean, --std and --white cannot apply")
        steps = replace(steps, mean=None, std=None, white=255)
    is_free = len(shape) > 2 and all(is_open(spec, axis - (not is_batched), request) for axis in axes)
    return ImageInput(spec, tuple(shape), channels, size, is_last, steps, is_batched, is_free)

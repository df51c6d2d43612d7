"""Describes how an image becomes a tensor. The user's options win over the model's own config."""

import contextlib
import math
import re
from dataclasses import dataclass, fields, replace
from typing import Any

from lockstep._base.text import shape_text
from lockstep._config.options import Parser, Spec, option
from lockstep._config.values import one_of, parse_shape

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".gif")
# These are Pillow's numbers for the filters.
FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}


def _sizes(given: Any) -> tuple[int, ...]:
    if len(sizes := parse_shape(given)) > 2:
        raise ValueError(f"{given}: give one size, or HxW")
    return sizes


def _numbers(given: Any, above: float = 0) -> tuple[float, ...]:
    parts = given if isinstance(given, list | tuple) else re.split(r"[,; ]+", str(given).strip("[]() "))
    with contextlib.suppress(ValueError):
        if (values := tuple(map(float, parts))) and all(above < value < math.inf for value in values):
            return values
    raise ValueError(f"{given}: give {'numbers above 0' if above == 0 else 'numbers'}, as in 0.5,0.5,0.5")


_RESIZE, _CROP = Parser(lambda given, _: _sizes(given)), Parser(lambda given, _: (_sizes(given) * 2)[:2])
_MEAN, _STD = Parser(lambda given, _: _numbers(given, -math.inf)), Parser(lambda given, _: _numbers(given))
_WHITE = Parser(lambda given, _: _numbers(given)[0], float)


@dataclass(frozen=True)
class Preprocessing(Spec):
    resize: tuple[int, ...] | None = option(None, _RESIZE, "The shorter side, or both.", "N|HxW")
    crop: tuple[int, int] | None = option(None, _CROP, "From the centre.", "N|HxW")
    mean: tuple[float, ...] | None = option(None, _MEAN, "Taken off each channel.", "X[,X,X]")
    std: tuple[float, ...] | None = option(None, _STD, "Divides each channel.", "X[,X,X]")
    channel_order: str | None = option(None, one_of("rgb", "bgr"), "Default: rgb.")
    white: float | None = option(
        None, _WHITE, "A white pixel's value. Default: 1, or 255 if --mean or --std is above 1.", "X"
    )
    filter: int | None = None
    # The longer side grows to at most this, where nothing is cropped.
    longest_side: int | None = None
    # The next three are for OpenMMLab's pipelines. This share of the shorter side is cut out before resizing.
    centre_share: float | None = None
    resizes_as_opencv: bool | None = None
    # The offset of a crop is rounded to an even number, and not down.
    crops_as_mmcv: bool | None = None

    @property
    def keeps_proportions(self) -> bool:
        return len(self.resize or ()) == 1 and not self.crop

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """Returns the height and the width of an image after resizing, rounded as transformers does."""
        if not self.resize or len(self.resize) == 2:
            return (self.resize[0], self.resize[1]) if self.resize else (height, width)
        shorter, longer = sorted((height, width))
        exact = min(self.resize[0], (self.longest_side or math.inf) * shorter / longer)
        sides = (shorter, longer) if round(exact) == shorter else (round(exact), int(exact * longer / shorter))
        return sides if height <= width else sides[::-1]

    @property
    def size(self) -> tuple[int, int] | None:
        return self.crop or ((self.resize[0], self.resize[-1]) if self.resize else None)

    def has_values_of(self, other: "Preprocessing") -> bool:
        """Says whether both turn a pixel into the same numbers."""
        return all(getattr(self, name) == getattr(other, name) for name in ("mean", "std", "white", "channel_order"))

    def over(self, config: "Preprocessing") -> "Preprocessing":
        given = {one.name: value for one in fields(self) if (value := getattr(self, one.name)) is not None}
        figures = {"mean": config.mean, "std": config.std}
        if (self.channel_order or config.channel_order or "rgb") != (config.channel_order or "rgb"):
            figures = {name: values and values[::-1] for name, values in figures.items()}
        if self.white is None and (self.mean or self.std):
            is_large = max((*(self.mean or ()), *(self.std or ()))) > 1
            given["white"] = 255 if is_large else 1 if self.mean and self.std else config.white or 1
        # The config's own figures, where they stay, move to the same scale.
        scale = given.get("white", config.white or 1) / (config.white or 1)
        given = {name: values and tuple(x * scale for x in values) for name, values in figures.items()} | given
        uncropped = {"crop": None} if self.resize and len(self.resize) == 2 and not self.crop else {}
        return replace(config, **given | uncropped)

    def scaled_to(self, size: tuple[int, int]) -> "Preprocessing":
        """Adapts a config's sizes to a model that takes another size. What it crops off stays in proportion."""
        if self.size in (None, size):
            return replace(self, longest_side=None)
        if not (self.crop and self.resize):
            return replace(self, resize=size, crop=None, longest_side=None)
        sides = size if len(self.resize) == 2 else [max(size)]
        resize = tuple(round(side * old / cut) for side, old, cut in zip(sides, self.resize, self.crop, strict=False))
        return replace(self, resize=resize, crop=size, longest_side=None)

    def describe(self, channels: int) -> str:
        side = " on the shorter side" if len(self.resize or ()) == 1 else ""
        steps = [f"cut to the central {self.centre_share:.0%}"] if self.centre_share else []
        steps += [f"resized to {shape_text(self.resize)}{side}"] if self.resize else []
        steps += [f"cropped to {shape_text(self.crop)}"] if self.crop else []
        steps += [f"{(self.channel_order or 'rgb').upper() if channels > 1 else 'grey'} from 0 to {self.white or 1:g}"]
        figures = {"mean": self.mean, "std": self.std}
        steps += [f"{name} {','.join(f'{x:g}' for x in values)}" for name, values in figures.items() if values]
        return ", ".join(steps)

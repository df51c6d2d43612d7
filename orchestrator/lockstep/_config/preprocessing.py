"""How an image becomes a tensor: the user's options, laid over the model's own config."""

import math
from dataclasses import dataclass, fields, replace

from lockstep._base.text import shape_text

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".gif")


@dataclass(frozen=True)
class Preprocessing:
    # The shorter side, or height and width.
    resize: tuple[int, ...] | None = None
    crop: tuple[int, int] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channel_order: str | None = None
    # A white pixel's value, before the mean is taken off.
    white: float | None = None
    filter: int | None = None
    # The most that the longer side may grow to, where nothing is cropped.
    longest_side: int | None = None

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
        return replace(
            config, **given, **({"crop": None} if self.resize and len(self.resize) == 2 and not self.crop else {})
        )

    def scaled_to(self, size: tuple[int, int]) -> "Preprocessing":
        """A config's sizes for a model that takes another size. What it crops off stays in proportion."""
        if self.size in (None, size):
            return replace(self, longest_side=None)
        if not (self.crop and self.resize):
            return replace(self, resize=size, crop=None, longest_side=None)
        return replace(self, resize=(round(max(size) * self.resize[0] / self.crop[0]),), crop=size, longest_side=None)

    def describe(self, channels: int) -> str:
        steps = (
            [f"resized to {shape_text(self.resize)}{' on the shorter side' * (len(self.resize) == 1)}"]
            if self.resize
            else []
        )
        steps += [f"cropped to {shape_text(self.crop)}"] if self.crop else []
        steps += [f"{(self.channel_order or 'rgb').upper() if channels > 1 else 'grey'} from 0 to {self.white or 1:g}"]
        steps += [
            f"{name} {','.join(f'{x:g}' for x in v)}" for name, v in (("mean", self.mean), ("std", self.std)) if v
        ]
        return ", ".join(steps)

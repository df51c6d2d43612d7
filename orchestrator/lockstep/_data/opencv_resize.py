"""Resizes as OpenCV does, to within one grey level. Unlike Pillow, it does not smooth an image that it shrinks."""

import numpy as np
from PIL import Image

from lockstep_proto._tensors import Array

_CUBIC = -0.75


def _taps(size: int, wanted: int, kind: int) -> tuple[Array, Array]:
    """Returns, for each result along an axis, the places that it reads and their weights."""
    if kind == Image.Resampling.NEAREST:
        return (np.arange(wanted) * (1 / (wanted / size))).astype(int)[:, None], np.ones((wanted, 1))
    centres = (np.arange(wanted)[:, None] + 0.5) * size / wanted - 0.5
    places = np.floor(centres) + (np.arange(-1, 3) if kind == Image.Resampling.BICUBIC else np.arange(2))
    x = np.abs(places - centres)
    cubic = np.where(x < 1, ((_CUBIC + 2) * x - _CUBIC - 3) * x * x + 1, _CUBIC * (((x - 5) * x + 8) * x - 4))
    return places.clip(0, size - 1).astype(int), cubic if kind == Image.Resampling.BICUBIC else 1 - x


def resized_as_opencv(image: Image.Image, size: tuple[int, int], kind: int) -> Image.Image:
    """Takes the height and the width, and one of Pillow's numbers for nearest, bilinear and bicubic."""
    values: Array = np.asarray(image)
    for wanted in size:
        places, weights = _taps(len(values), wanted, kind)
        values = np.einsum("ot...,ot->o...", values[places], weights).swapaxes(0, 1)
    return Image.fromarray(np.floor(values + 0.5).clip(0, 255).astype(np.uint8))

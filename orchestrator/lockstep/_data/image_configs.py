"""Reads a model's own preprocessing from the configs of transformers and timm."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep._base.diagnostics import Caution, Diagnostic
from lockstep._base.errors import UsageError
from lockstep._base.text_files import read_config
from lockstep._config.preprocessing import FILTERS, Preprocessing

_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_CROPS = {"is_square": False, "do_center_crop": True, "crop_size": 224}
_DETECTS = {"is_square": False, "size": {"shortest_edge": 800, "longest_edge": 1333}, "resample": 2, **_IMAGENET}
_USUAL = {"is_square": True, "do_center_crop": False, "size": 224, "resample": 3, **_HALVES}
# This is what each of transformers' processors does where its config is silent. `is_square` says how it reads a bare
# size.
PROCESSORS: dict[str, Mapping[str, Any]] = {
    "Beit": {"crop_size": 224},
    "Bit": _CROPS | _OPENAI,
    "Blip": {"size": 384, **_OPENAI},
    "ChineseCLIP": _CROPS | _OPENAI,
    "CLIP": _CROPS | _OPENAI,
    "ConvNext": {"is_square": False, "size": 384, "crop_pct": 0.875},
    "DeiT": {"size": 256, "do_center_crop": True, "crop_size": 224},
    "Detr": _DETECTS,
    "EfficientNet": {"size": 346, "crop_size": 289, "include_top": True},
    "Levit": _CROPS | _IMAGENET,
    "MobileNetV1": _CROPS | {"size": 256, "resample": 2},
    "MobileNetV2": _CROPS | {"size": 256, "resample": 2},
    "MobileViT": _CROPS | {"crop_size": 256, "do_flip_channel_order": True},
    "OwlViT": {"size": 768, "crop_size": 768, **_OPENAI},
    "PoolFormer": _CROPS | _IMAGENET | {"crop_pct": 0.9},
    "Pvt": _IMAGENET,
    "RTDetr": {"size": {"height": 640, "width": 640}, "resample": 2, "do_normalize": False, **_IMAGENET},
    "Segformer": {"size": 512, "resample": 2, **_IMAGENET},
    "Siglip": {"size": {"height": 224, "width": 224}, "is_square": False},
    "ViT": {"resample": 2},
}


def _sizes(value: Any, *, is_square: bool) -> tuple[int, ...]:
    """Returns the shorter side alone, or the height and the width."""
    if isinstance(value, Mapping):
        names = ["shortest_edge"] if value.get("shortest_edge") else ["height", "width"]
        return tuple(int(value[name]) for name in names)
    if isinstance(value, Sequence):
        return (int(value[0]), int(value[1]))
    return (int(value),) * (2 if is_square else 1) if value else ()


def _figures(value: Any) -> tuple[float, ...] | None:
    return None if value is None else tuple(map(float, value if isinstance(value, list) else [value]))


def _with_defaults(given: Mapping[str, Any], kind: str) -> Mapping[str, Any]:
    table = {key: value for key, value in given.items() if value is not None}
    if kind in PROCESSORS:
        return {**_USUAL, **PROCESSORS[kind], **table}
    crops = table.get("do_center_crop", True) and "crop_size" in table
    guesses = {"do_center_crop": crops, "is_square": not crops and "crop_pct" not in table}
    return {**guesses, "do_flip_channel_order": table.get("do_flip_channels"), **table}


def _geometry(table: Mapping[str, Any], kind: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the sizes to resize and to crop to. Either may be empty."""
    resize = _sizes(table.get("size"), is_square=table["is_square"]) if table.get("do_resize", True) else ()
    crop = _sizes(table.get("crop_size"), is_square=True) if table["do_center_crop"] else ()
    if kind == "Levit" and len(resize) == 1:
        return (int(256 / 224 * resize[0]),), crop
    if kind == "PoolFormer":
        return tuple(int(side / table["crop_pct"]) for side in dict.fromkeys(resize)), crop
    if table.get("crop_pct") and len(resize) == 1 and (kind == "ConvNext" or (kind not in PROCESSORS and not crop)):
        # ConvNeXt's processor, which ResNet has too, crops below 384 and stretches above.
        return ((int(resize[0] / table["crop_pct"]),), crop or resize) if resize[0] < 384 else (resize * 2, crop)
    return resize, crop


def _of_transformers(given: Mapping[str, Any], notes: list[Diagnostic]) -> Preprocessing:
    name = str(given.get("image_processor_type") or given.get("feature_extractor_type") or "")
    kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name)
    if kind and kind not in PROCESSORS:
        notes.append(Caution.UNKNOWN_PROCESSOR.of(name=name))
    table = _with_defaults(given, kind)
    resize, crop = _geometry(table, kind)
    # MobileViT's processor has a mean and a std, and never uses them.
    normalises, rescales = table.get("do_normalize", True) and kind != "MobileViT", table.get("do_rescale", True)
    mean, std = (_figures(table.get(key)) if normalises else None for key in ("image_mean", "image_std"))
    if kind == "EfficientNet" and rescales and table.get("rescale_offset"):
        mean = tuple(value + 1 for value in mean or [0])
    if kind == "EfficientNet" and table["include_top"]:
        std = tuple(value * value if std else value for value in _figures(table["image_std"]) or ())
    longest = table["size"].get("longest_edge") if isinstance(table.get("size"), Mapping) else table.get("max_size")
    return Preprocessing(
        resize=resize or None,
        crop=(crop[0], crop[-1]) if crop else None,
        mean=mean,
        std=std,
        channel_order="bgr" if table.get("do_flip_channel_order") else None,
        white=round(255 * table.get("rescale_factor", 1 / 255), 6) if rescales else 255,
        filter=table.get("resample") if table.get("resample") in FILTERS.values() else None,
        longest_side=int(longest) if longest else None,
    )


def _of_timm(table: Mapping[str, Any]) -> Preprocessing:
    _, height, width = table["input_size"]
    resize = (math.floor(height / table.get("crop_pct", 1)),) * (2 if table.get("crop_mode") == "squash" else 1)
    mean, std = _figures(table.get("mean")), _figures(table.get("std"))
    return Preprocessing(resize, (height, width), mean, std, filter=FILTERS.get(table.get("interpolation", "")))


def own_preprocessing(folders: Sequence[Path], notes: list[Diagnostic]) -> Preprocessing:
    """Reads the model's preprocessing, and tries the configs in the order in which transformers does."""
    try:
        nested = read_config(folders, "processor_config.json").get("image_processor")
        if table := nested or read_config(folders, "preprocessor_config.json"):
            return Preprocessing() if "sampling_rate" in table else _of_transformers(table, notes)
        timm = read_config(folders, "config.json").get("pretrained_cfg")
        return _of_timm(timm) if timm else Preprocessing()
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise UsageError(f"the preprocessing config beside the model cannot be used: {error!r}") from error

"""Reads how an OpenMMLab config prepares its test images."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from lockstep._base.diagnostics import Caution, Diagnostic
from lockstep._base.errors import UsageError
from lockstep._config.preprocessing import FILTERS, Preprocessing

Config = Mapping[str, Any]
COLOUR_SWITCHES = ("to_rgb", "bgr_to_rgb", "rgb_to_bgr")
_PIPELINES = ("test_dataloader.dataset.pipeline", "data.test.pipeline", "test_pipeline")
# These steps only load, normalise or pack an image.
_WITHOUT_GEOMETRY = ("Load", "Pack", "Normalize", "ImageToTensor", "ToTensor", "Collect", "DefaultFormatBundle")


def at(config: Any, key: str) -> Any:
    for part in key.split("."):
        config = config.get(part) if isinstance(config, Mapping) else None
    return config


def _steps(pipeline: Any, path: str) -> Iterator[tuple[str, str, Config]]:
    """Yields each step's key, type and settings."""
    for index, step in enumerate(pipeline if isinstance(pipeline, list) else ()):
        if isinstance(step, Mapping):
            yield f"{path}.{index}", str(step.get("type")).rpartition(".")[2], step
            yield from _steps(step.get("transforms"), f"{path}.{index}.transforms")


def pipeline_key(config: Config) -> str:
    """Returns the key of the pipeline that OpenMMLab's own test would run."""
    return next((key for key in _PIPELINES if at(config, key)), _PIPELINES[0])


def normalising_table(config: Config) -> tuple[str, Config]:
    """Returns its key too. Old configs normalise in the pipeline, and new ones in the model."""
    all_steps = (found for key in _PIPELINES for found in _steps(at(config, key), key))
    steps = [(path, step) for path, kind, step in all_steps if kind == "Normalize"]
    preprocessors = [(key, at(config, key)) for key in ("model.data_preprocessor", "data_preprocessor")]
    tables = [*preprocessors, *steps[:1], ("img_norm_cfg", config.get("img_norm_cfg"))]
    known = [(key, table) for key, table in tables if isinstance(table, Mapping)]
    return next(((key, table) for key, table in known if table.get("mean")), known[0] if known else ("", {}))


def _pair(size: Any) -> tuple[int, int]:
    return (int(size), int(size)) if isinstance(size, int | float) else (int(size[0]), int(size[1]))


def _resizing(step: Config, filter_name: str) -> dict[str, Any] | None:
    name, uses_pillow = step.get("interpolation", filter_name), step.get("backend") == "pillow"
    if name not in (FILTERS if uses_pillow else ("nearest", "bilinear", "bicubic")):
        return None
    return {"filter": FILTERS[name], "resizes_as_opencv": not uses_pillow}


def _geometry(kind: str, step: Config, before: Preprocessing) -> dict[str, Any] | None:
    """Returns the fields that a step sets, or None if it cannot be run. mmcv gives sizes as width and height."""
    if kind == "CenterCrop" and not (before.crop or step.get("efficientnet_style")):
        return {"crop": _pair(step["crop_size"])[::-1]}
    if before.size or not (sampling := _resizing(step, "bicubic" if kind == "EfficientNetCenterCrop" else "bilinear")):
        return None
    if kind == "ResizeEdge" and step.get("edge", "short") == "short":
        return {"resize": (int(step["scale"]),), **sampling}
    if kind == "EfficientNetCenterCrop":
        side = int(step["crop_size"])
        return {"resize": (side, side), "centre_share": side / (side + step.get("crop_padding", 32)), **sampling}
    if kind == "Resize" and step.get("size"):  # This is MMClassification's, which has the height first.
        height, width = _pair(step["size"])
        return {"resize": (height,) if width == -1 else (height, width), **sampling}
    if kind == "Resize" and step.get("scale") and not step.get("keep_ratio"):
        return {"resize": _pair(step["scale"])[::-1], **sampling}
    return None


def config_preprocessing(config: Config, notes: list[Diagnostic]) -> Preprocessing:
    """Returns the test pipeline with the normalisation. OpenMMLab reads images as BGR from 0 to 255."""
    (_, table), key, skipped = normalising_table(config), pipeline_key(config), list[str]()
    is_rgb = table.get("bgr_to_rgb") or table.get("rgb_to_bgr") or table.get("to_rgb", table.get("type") == "Normalize")
    figures = {"mean": table.get("mean"), "std": table.get("std"), "white": 255}
    found = Preprocessing(crops_as_mmcv=True).with_options({**figures, "channel_order": "rgb" if is_rgb else "bgr"})
    for path, kind, step in _steps(at(config, key), key):
        try:
            fields = {} if kind.startswith(_WITHOUT_GEOMETRY) else _geometry(kind, step, found)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise UsageError(f"the config's {path}, {kind}, cannot be read: {error!r}") from error
        found, skipped = replace(found, **fields or {}), [*skipped, *([kind] if fields is None else [])]
    if skipped:
        notes.append(Caution.OTHER_PREPROCESSING.of(steps=skipped))
    return found

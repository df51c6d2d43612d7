"""Finds a model's own preprocessing of images: its processor, or else the plain steps in its config."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep._base.diagnostics import Caution, Diagnostic
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.text_files import read_config
from lockstep._config.preprocessing import FILTERS, Preprocessing
from lockstep._data.processors import PROCESSOR_FILES, Processor, Processors, files_in

_EXAMPLE = np.zeros((64, 64, 3), np.uint8)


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


def _plain_steps(given: Mapping[str, Any]) -> Preprocessing:
    """Reads a config that no processor of transformers stands behind, and takes each key at its word."""
    table = {key: value for key, value in given.items() if value is not None}
    crop = _sizes(table.get("crop_size"), is_square=True) if table.get("do_center_crop", True) else ()
    is_square = not crop and "crop_pct" not in table
    resize = _sizes(table.get("size"), is_square=is_square) if table.get("do_resize", True) else ()
    if table.get("crop_pct") and len(resize) == 1 and not crop:
        crop = resize
        resize = (int(resize[0] / table["crop_pct"]),)
    mean, std = (
        _figures(table.get(key)) if table.get("do_normalize", True) else None for key in ("image_mean", "image_std")
    )
    longest = table["size"].get("longest_edge") if isinstance(table.get("size"), Mapping) else table.get("max_size")
    return Preprocessing(
        resize=resize or None,
        crop=(crop[0], crop[-1]) if crop else None,
        mean=mean,
        std=std,
        channel_order="bgr" if table.get("do_flip_channel_order", table.get("do_flip_channels")) else None,
        white=round(255 * table.get("rescale_factor", 1 / 255), 6) if table.get("do_rescale", True) else 255,
        filter=table.get("resample") if table.get("resample") in FILTERS.values() else None,
        longest_side=int(longest) if longest else None,
    )


def _measured_steps(processor: Processor) -> Preprocessing:
    steps: dict[str, Any] = {**processor.settings["steps"]}
    steps |= {name: tuple(value) or None for name, value in steps.items() if isinstance(value, list)}
    return Preprocessing(**steps)


def own_preprocessing(
    folders: Sequence[Path], processors: Processors, notes: list[Diagnostic]
) -> tuple[Preprocessing, Processor | None]:
    """Returns the model's steps. If it has a processor, they only come near that, and are for flags to change."""
    table = read_config(folders, "processor_config.json").get("image_processor")
    table = table or read_config(folders, "preprocessor_config.json")
    model = read_config(folders, "config.json")
    try:
        if "sampling_rate" in table or not (table or "pretrained_cfg" in model):
            return Preprocessing(), None
        name = table.get("image_processor_type") or table.get("feature_extractor_type")
        if name := name or model.get("model_type") or model.get("architecture"):
            try:
                processor = processors.open("images", files_in(folders, PROCESSOR_FILES), _EXAMPLE)
                return _measured_steps(processor), processor
            except BackendFailure as failure:
                if failure.status != "unsupported":
                    raise
                notes.append(Caution.UNKNOWN_PROCESSOR.of(name=str(name), message=failure.message))
        return _plain_steps(table), None
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise UsageError(f"the preprocessing config beside the model cannot be used: {error!r}") from error

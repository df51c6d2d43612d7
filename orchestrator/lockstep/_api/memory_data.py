"""Turns data that is in memory into the arrays and the files that the options take."""

import csv
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from PIL import Image, ImageOps

from lockstep._base.errors import UsageError
from lockstep._base.text_files import check_encoding
from lockstep._data.samples import DATA_SUFFIXES

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _array(value: Any) -> Any:
    """NumPy reads no tensor of PyTorch's that has a gradient, lies on a GPU, or is in bfloat16."""
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    is_bfloat16 = str(tensor.dtype) == "torch.bfloat16"
    return tensor.float().numpy().astype(ml_dtypes.bfloat16) if is_bfloat16 else tensor.numpy()


def _arrays(value: Any) -> Any:
    return {name: _array(one) for name, one in value.items()} if isinstance(value, Mapping) else _array(value)


def _are_texts(items: Sequence[Any]) -> bool:
    """Tells sentences from file names, so that a mistyped name is still an error."""
    if not all(isinstance(item, str) for item in items):
        return False
    looks_like_files = (
        os.path.exists(item) or Path(item).suffix.lower() in DATA_SUFFIXES or ("/" in item and len(item.split()) == 1)  # noqa: PTH110
        for item in items
    )
    has_words = any(len(item.split()) > 1 or not item.isascii() for item in items)
    # One text in a thousand may well be "." or end in ".txt".
    return sum(looks_like_files) < len(items) / 2 and (has_words or len(items) > 1)


def _inputs(given: Any, folder: Path, encoding: str) -> Any:
    is_single = _is_path(given) or isinstance(given, Mapping | Image.Image) or hasattr(given, "__array__")
    if not (is_single or isinstance(given, list | tuple)):
        raise UsageError(f"inputs is a {type(given).__name__}: give a path, arrays, or a list of them")
    items = [given] if is_single else [*given]
    if not items:
        raise UsageError("inputs is empty")
    are_images = all(isinstance(item, Image.Image) for item in items)
    if not (are_images or _are_texts(items)):
        return [*map(_arrays, items)]
    folder.mkdir()
    for index, item in enumerate(items):
        # The names keep the order, which labels go by.
        name = f"{index:0{len(str(len(items)))}}"
        if are_images:
            image = ImageOps.exif_transpose(item)
            (image if image.mode in _PNG_MODES else image.convert("RGB")).save(folder / f"{name}.png", compress_level=0)
        else:
            (folder / f"{name}.txt").write_text(item, encoding=encoding, newline="")
    return folder


def _expected(given: Any) -> Any:
    if not (isinstance(given, list | tuple) and all(hasattr(one, "__array__") for one in given)):
        return _arrays(given)
    if len(given) != 1:
        raise UsageError("expected has several outputs: give them as a dict by name")
    return _array(given[0])


def _labels(given: Any, folder: Path, encoding: str) -> Path:
    labels = np.asarray(_array(given))
    if not labels.ndim:
        raise TypeError("it is no list")
    if labels.dtype.kind not in "UO":
        np.save(folder / "labels.npy", labels)
        return folder / "labels.npy"
    with (folder / "labels.tsv").open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerows([("label", "sample"), *((label, "-") for label in labels)])
    return folder / "labels.tsv"


def _classes(given: Any, folder: Path, encoding: str) -> Path:
    names = dict(given) if isinstance(given, Mapping) else [*map(str, given)]
    (folder / "classes.json").write_text(json.dumps(names), encoding=encoding)
    return folder / "classes.json"


def _tokenizer(given: Any, folder: Path) -> Path:
    if hasattr(given, "save_pretrained"):
        given.save_pretrained(folder / "tokenizer")
        return folder / "tokenizer"
    if not hasattr(given, "to_str"):
        raise UsageError(f"tokenizer is a {type(given).__name__}, but must be a path or one of Hugging Face's")
    (folder / "tokenizer.json").write_text(given.to_str(), encoding="utf-8")
    return folder / "tokenizer.json"


def saved_data(options: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Returns the options, in which all data is now a path or arrays."""
    encoding = options.get("encoding") or "utf-8"
    check_encoding(encoding)
    savers: dict[str, Callable[[Any], Any]] = {
        "inputs": lambda given: _inputs(given, folder / "inputs", encoding),
        "expected": _expected,
        "labels": lambda given: given if _is_path(given) else _labels(given, folder, encoding),
        "classes": lambda given: given if _is_path(given) else _classes(given, folder, encoding),
        "tokenizer": lambda given: given if _is_path(given) else _tokenizer(given, folder),
    }
    found = dict(options)
    for key in (key for key in savers if options.get(key) is not None):
        try:
            found[key] = savers[key](options[key])
        except (TypeError, ValueError) as error:
            raise UsageError(f"{key} cannot be read: {error}") from error
    return found

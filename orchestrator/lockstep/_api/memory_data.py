"""Turns data that is in memory into the arrays and the files that the options take."""

import csv
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from PIL import Image

from lockstep._base.errors import UsageError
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
    items = [*given] if isinstance(given, list | tuple) else [given]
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
            (item if item.mode in _PNG_MODES else item.convert("RGB")).save(folder / f"{name}.png", compress_level=0)
        else:
            (folder / f"{name}.txt").write_text(item, encoding=encoding, newline="")
    return folder


def _labels(given: Any, folder: Path, encoding: str) -> Path:
    labels = np.asarray(_array(given))
    if labels.dtype.kind not in "UO":
        np.save(folder / "labels.npy", labels)
        return folder / "labels.npy"
    with (folder / "labels.tsv").open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerows([("label", "sample"), *((label, "-") for label in labels)])
    return folder / "labels.tsv"


def _classes(names: Sequence[Any], folder: Path, encoding: str) -> Path:
    (folder / "classes.json").write_text(json.dumps([*map(str, names)]), encoding=encoding)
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
    found = dict(options)
    encoding = options.get("encoding") or "utf-8"
    if options.get("inputs") is not None:
        found["inputs"] = _inputs(options["inputs"], folder / "inputs", encoding)
    if options.get("expected") is not None:
        found["expected"] = _arrays(options["expected"])
    in_memory = {key: value for key, value in options.items() if value is not None and not _is_path(value)}
    if "labels" in in_memory:
        found["labels"] = _labels(options["labels"], folder, encoding)
    if "classes" in in_memory:
        found["classes"] = _classes(options["classes"], folder, encoding)
    if "tokenizer" in in_memory:
        found["tokenizer"] = _tokenizer(options["tokenizer"], folder)
    return found

"""Reads whole input sets, from `.npz`, `.npy` and JSON files and from ONNX's test data folders."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from lockstep._base.errors import UsageError
from lockstep._base.files import find_files, first_bytes
from lockstep._base.tensor_files import plain_array, read_array, read_npz
from lockstep._base.text_files import read_text
from lockstep_proto._tensors import Array

SUFFIXES = (".npz", ".npy", ".json")
# This is a path, or arrays by name. The name of a bare array is empty.
Given = Path | Mapping[str, Array]


@dataclass(frozen=True)
class GivenSet:
    """Holds one input set as the user gave it, before it is matched to the model."""

    title: str
    arrays: Mapping[str, Array]
    expected: Mapping[str, Array] = field(default_factory=dict)
    # This says whether names that the model does not know are matched by their order.
    is_ordered: bool = False


def _numbered(paths: Iterator[Path]) -> list[Path]:
    numbers = {path: re.fullmatch(r".*_([0-9]+)", path.stem) for path in paths}
    return [path for _, path in sorted((int(number[1]), path) for path, number in numbers.items() if number)]


def test_data_sets(folder: Path) -> list[Path]:
    return [folder] if (folder / "input_0.pb").exists() else _numbered(folder.glob("test_data_set_*"))


def _read_protos(paths: Sequence[Path]) -> dict[str, Array]:
    arrays = {}
    for path in paths:
        first_bytes(path, "a tensor")
        try:
            tensor = onnx.TensorProto.FromString(path.read_bytes())
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                raise ValueError("its data lies in another file")
            name = tensor.name if tensor.name and tensor.name not in arrays else path.stem
            arrays[name] = plain_array(onnx.numpy_helper.to_array(tensor), str(path))
        except (DecodeError, ValueError, TypeError, KeyError) as error:
            raise UsageError(f"{path} is no ONNX tensor, or is truncated: {error}") from error
    return arrays


def _read_test_data(folder: Path) -> GivenSet:
    inputs, outputs = (_read_protos(_numbered(folder.glob(f"{kind}_*.pb"))) for kind in ("input", "output"))
    return GivenSet(str(folder), inputs, outputs, is_ordered=True)


def read_npy(path: Path, flag: str) -> Array:
    if not first_bytes(path, "the array").startswith(b"\x93NUMPY"):
        raise UsageError(f"{flag} {path} is no .npy file: save one with numpy.save")
    try:
        with path.open("rb") as file:
            return read_array(file, f"{flag} {path}")
    except (ValueError, EOFError) as error:
        raise UsageError(f"{flag} {path} is truncated, or holds more than a plain array: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    name, count = next(iter(Counter(name for name, _ in pairs).most_common(1)), ("", 0))
    if count > 1:
        raise ValueError(f"the key {name!r} is there twice")
    return dict(pairs)


def _read_json(path: Path, flag: str) -> list[dict[str, Array]]:
    """Reads an object with nested lists by name, a list of such objects, or a bare nested list."""
    try:
        value = json.loads(read_text(path, "the inputs"), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{flag} {path} is not valid JSON: {error}") from error
    is_list_of_sets = isinstance(value, list) and value and all(isinstance(part, dict) for part in value)
    sets = []
    for table in value if is_list_of_sets else [value if isinstance(value, dict) else {"": value}]:
        sets.append(dict[str, Array]())
        for name, lists in table.items():
            where = f"{flag} {path}: {name!r}" if name else f"{flag} {path}"
            try:
                sets[-1][name] = plain_array(np.asarray(lists), where)
            except ValueError:
                raise UsageError(f"{where} has rows of unequal length") from None
    return sets


def files_in(given: Given) -> Sequence[Given]:
    if isinstance(given, Path) and given.is_dir() and not test_data_sets(given):
        return find_files(given, SUFFIXES, Counter())
    return [given]


def read_sets(given: Given, flag: str) -> list[GivenSet]:
    if not isinstance(given, Path):
        return [GivenSet("", {name: plain_array(np.asarray(x), f"{flag} {name!r}") for name, x in given.items()})]
    if given.is_dir() and (folders := test_data_sets(given)):
        return [_read_test_data(folder) for folder in folders]
    if given.is_dir():
        return [one for path in files_in(given) for one in read_sets(path, flag)]
    if given.suffix.lower() == ".json":
        return [GivenSet(str(given), arrays) for arrays in _read_json(given, flag)]
    if given.suffix.lower() == ".pb":
        return [GivenSet(str(given), _read_protos([given]), is_ordered=True)]
    arrays = {"": read_npy(given, flag)} if given.suffix.lower() == ".npy" else read_npz(given, flag)
    return [GivenSet(str(given), arrays)]

"""Reads data that comes sample by sample, before it is fitted to a model."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lockstep._base.diagnostics import Note
from lockstep._base.errors import UsageError
from lockstep._base.files import find_files, first_bytes
from lockstep._base.text import shape_text
from lockstep._base.text_files import TextReader
from lockstep._config.preprocessing import IMAGE_SUFFIXES
from lockstep._config.specs import CaseSpec, CheckSpec
from lockstep._data import input_sets, packed
from lockstep._data.classes import LABEL_KEYS, Classes
from lockstep._data.labels import labels_by_file, labels_in_order

# A sample holds its content (a path, encoded bytes, pixels, text or arrays by name), a title, and its label or None.
Sample = tuple[Any, str, Any]
Kind = Literal["images", "texts", "recordings", "rows"]
# The last few cannot be decoded, and are listed so that they get a message about audio.
_AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".m4a", ".aac", ".wma")
DATA_SUFFIXES = (*IMAGE_SUFFIXES, *_AUDIO_SUFFIXES, *input_sets.SUFFIXES, ".pb", ".txt", ".gz", ".bin", ".rec", ".csv")
# This says what samples are, by how they are stored. All other ways of storing hold images.
_CONTENTS: dict[str, Kind] = {"recordings": "recordings", "texts": "texts", "lines": "texts", "sets": "rows"}


@dataclass
class Samples:
    """Holds a data set that can be read any number of times."""

    kind: Kind
    read: Callable[[], Iterator[Sample]]
    has_labels: bool
    # This counts the skipped files by the reason.
    skipped: Counter[str] = field(default_factory=Counter)


def _suffixes_by_kind(image_suffixes: Collection[str]) -> dict[str, Collection[str]]:
    return {"images": image_suffixes, "recordings": _AUDIO_SUFFIXES, "sets": input_sets.SUFFIXES, "texts": [".txt"]}


def _folder_kind(folder: Path, image_suffixes: Collection[str], taken: Collection[str]) -> str:
    """Picks among the kinds of file in a folder: one that the model takes, and of those the most common."""
    files = find_files(folder, None, Counter())
    suffixes = Counter(file.suffix.lower() for file in files)
    kinds = {kind: own for kind, own in _suffixes_by_kind(image_suffixes).items() if suffixes.keys() & {*own}}
    if not kinds:
        raise UsageError(f"--inputs {folder} holds no images ({' '.join(image_suffixes)}), audio, tensors or text")

    def rank(kind: str) -> tuple[bool, int]:
        # JSON files beside other data are mostly its annotations.
        return kind in taken, sum(suffixes[suffix] for suffix in kinds[kind] if suffix != ".json")

    return max(kinds, key=rank)


def kind_of(path: Path, image_suffixes: Collection[str], taken: Collection[str]) -> str:
    """Returns `sets` for files of whole input sets, and otherwise how the samples are stored.

    `taken` names the kinds of file that the model can take.
    """
    if path.is_dir():
        return "sets" if input_sets.test_data_sets(path) else _folder_kind(path, image_suffixes, taken)
    first_bytes(path, "--inputs")
    if path.suffix.lower() in _AUDIO_SUFFIXES:
        return "recordings"
    if path.suffix.lower() in (*image_suffixes, ".txt"):
        return "lines" if path.suffix.lower() == ".txt" else "images"
    return (path.suffix.lower() not in (*input_sets.SUFFIXES, ".pb") and packed.packing_of(path)) or "sets"


def _file_labels(
    files: list[Path], root: Path, check: CheckSpec, classes: Classes, reader: TextReader
) -> dict[Path, Any] | None:
    labels = check.labels
    if labels and not labels.is_dir():
        is_list = labels.suffix.lower() not in (".npy", ".npz") and packed.packing_of(labels) != "idx"
        if not (named := labels_by_file(labels, files, root, reader) if is_list else None):
            in_order = labels_in_order(labels, len(files), classes, reader)
            numbers = [[int(number) for number in re.findall("[0-9]+", str(file))] for file in files]
            for before, after, (low, high) in zip(files, files[1:], itertools.pairwise(numbers), strict=False):
                if low > high and re.sub("[0-9]+", "0", str(before)) == re.sub("[0-9]+", "0", str(after)):
                    doubt = f"does {before.name} come before {after.name}, as in the alphabet?"
                    raise UsageError(f"--labels {labels}: {doubt} Give each label its file's name")
            return dict(zip(files, in_order, strict=True))
        return dict(zip(named, classes.numbered([*named.values()], f"--labels {labels}", reader.notes), strict=True))
    root = labels or root
    top = root.absolute()
    parts = [file.relative_to(top).parts for file in map(Path.absolute, files) if file.is_relative_to(top)]
    folders = [path[0] for path in parts if len(path) > 1]
    if len(folders) < len(files):
        if labels:
            rule = "every file must lie in a subfolder of it that is named after its class"
            raise UsageError(f"--labels {labels}: {rule}")
        return None
    with contextlib.suppress(*(() if check.needs_labels or classes.path else [UsageError])):
        numbers = classes.numbered(folders, f"the subfolders of {root}", reader.notes)
        # Unless labels were asked for, folders such as 2024 and 2025 are no classes.
        if check.needs_labels or all(isinstance(n, int) and 0 <= n < (classes.count or 0) for n in numbers):
            reader.notes.append(Note.FOLDER_LABELS.of())
            return dict(zip(files, numbers, strict=True))
    return None


def _of_files(kind: Kind, spec: CaseSpec, classes: Classes, reader: TextReader) -> Samples:
    """Returns samples that have a file each."""
    paths = [path for path in spec.inputs.sources if isinstance(path, Path)]
    suffixes = _suffixes_by_kind(spec.inputs.image_suffixes)[kind]
    skipped = Counter[str]()
    files = [file for path in paths for file in find_files(path, suffixes, skipped)]
    labels = _file_labels(files, paths[0], spec.check, classes, reader)
    if labels is not None:
        skipped["without a label"] = len(files) - len(labels)
        files = [file for file in files if file in labels]

    def read() -> Iterator[Sample]:
        for file in files:
            content = reader.read(file, "the text") if kind == "texts" else file
            yield content, str(file), labels[file] if labels else None

    return Samples(kind, read, labels is not None, skipped)


def _lines(path: Path, reader: TextReader) -> Iterator[Sample]:
    lines = enumerate(reader.read(path, "the text").split("\n"), 1)
    return ((line.strip(), f"{path}, line {number}", None) for number, line in lines if line.strip())


def _idx(path: Path) -> Iterator[Sample]:
    with packed.idx_rows(path) as rows:
        if len(rows.shape) < 3 or rows.dtype != np.uint8:
            raise UsageError(f"--inputs {path} is an IDX file, but holds no 8-bit images: is it the labels?")
        yield from ((pixels, f"{path}, image {index}", None) for index, pixels in enumerate(rows))


def _rows(arrays: Mapping[str, Any], title: str, input_names: Collection[str]) -> Iterator[Sample]:
    if len(counts := {rows.shape[:1] for rows in arrays.values()}) != 1 or () in counts:
        shapes = ", ".join(f"{name!r} is {shape_text(rows.shape)}" for name, rows in arrays.items())
        raise UsageError(f"--inputs {title}: its arrays must have a row for each sample, but {shapes}")
    key = label_key(arrays, input_names)
    for index, row in enumerate(zip(*arrays.values(), strict=True)):
        named = dict(zip(arrays, row, strict=True))
        label = named.pop(key) if key else None
        yield named, f"{title}, row {index}".lstrip(", "), label


def tables(given: Sequence[input_sets.Given], input_names: Collection[str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields each file's title, and its arrays by name. Those of NumPy's files are read as they are iterated."""
    sources = [one for source in given for one in input_sets.files_in(source)]
    paths = [one for one in sources if isinstance(one, Path) and one.suffix.lower() in (".npz", ".npy")]
    if len(input_names) > 1 and len(paths) == len(sources) and all(path.suffix.lower() == ".npy" for path in paths):
        with contextlib.ExitStack() as stack:
            arrays = {path.stem: stack.enter_context(packed.array_rows(path))[""] for path in paths}
            yield ", ".join(map(str, paths)), arrays
        return
    for source in sources:
        if isinstance(source, Path) and source in paths:
            with packed.array_rows(source) as arrays:
                yield str(source), arrays
        else:
            yield from ((one.title, one.arrays) for one in input_sets.read_sets(source, "--inputs"))


def label_key(names: Collection[str], input_names: Collection[str]) -> str | None:
    """Names the array of an `.npz` file that holds labels."""
    return next((key for key in LABEL_KEYS if key in names and key not in input_names and len(names) > 1), None)


def _samples_in(given: input_sets.Given, kind: str, reader: TextReader) -> Iterator[Sample]:
    assert isinstance(given, Path)
    if kind in ("lines", "idx"):
        return _lines(given, reader) if kind == "lines" else _idx(given)
    images = packed.cifar_images(given) if kind == "cifar" else packed.record_images(given)
    return ((image, f"{given}, image {index}", label) for index, (image, label) in enumerate(images))


def open_samples(spec: CaseSpec, kind: str, classes: Classes, reader: TextReader, input_names: list[str]) -> Samples:
    """Opens a case's --inputs with their labels. `kind` says how they are stored, as `kind_of` does."""
    content = _CONTENTS.get(kind, "images")
    if kind in ("images", "recordings", "texts"):
        return _of_files(content, spec, classes, reader)
    given = spec.inputs.sources
    labels = spec.check.labels

    def read() -> Iterator[Sample]:
        if kind != "sets":
            return itertools.chain.from_iterable(_samples_in(one, kind, reader) for one in given)
        return (row for title, arrays in tables(given, input_names) for row in _rows(arrays, title, input_names))

    if not labels or labels in given:
        files = tables(given, input_names) if kind == "sets" else ()
        keys = {title: label_key(arrays, input_names) for title, arrays in files}
        if any(keys.values()) and (unlabelled := [title for title, key in keys.items() if not key]):
            raise UsageError(f"--inputs {unlabelled[0]} has no labels, and others do")
        return Samples(content, read, next(read(), (None, "", None))[2] is not None)
    if labels.is_dir():
        raise UsageError(f"--labels {labels} is a folder, which labels only the files inside it")
    numbers = labels_in_order(labels, sum(1 for _ in read()), classes, reader)
    return Samples(content, lambda: ((x, title, n) for (x, title, _), n in zip(read(), numbers, strict=True)), True)

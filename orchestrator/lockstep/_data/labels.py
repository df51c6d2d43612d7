"""Reads labels, from class folders, lists and arrays."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from lockstep._base.errors import UsageError
from lockstep._base.text_files import TextReader
from lockstep._config.preprocessing import IMAGE_SUFFIXES
from lockstep._data.classes import LABEL_KEYS, NUMBER, Classes, normalised
from lockstep._data.input_sets import read_npy
from lockstep._data.packed import array_rows, idx_rows, packing_of

_FILE_SUFFIXES = (*IMAGE_SUFFIXES, ".txt")
_Row = tuple[int, list[str]]


def _rows(path: Path, reader: TextReader) -> list[_Row]:
    """Returns the cells of each line that has any, with its number."""
    text = reader.read(path, "the labels")
    # One line that starts with a tab is a header above an index column, and then every tab counts.
    blanks = " " if len(re.findall(r"(?m)^\t+\S", text)) == 1 else None
    lines = [(n, line.strip(blanks)) for n, line in enumerate(text.split("\n"), 1)]
    lines = [(n, line) for n, line in lines if line.strip(',;\t" ') and not line.startswith(("# ", "sep="))]
    counts = Counter({mark: sum(mark in line for _, line in lines) for mark in "\t;|,"})
    mark, count = counts.most_common(1)[0]
    # A name may hold commas, in a list that has spaces between its columns.
    spaced = [re.fullmatch(r"(.+?\.[A-Za-z]{3,4})\s+([^,;|\s].*)|(\S+)\s+([0-9]+)", x.strip()) for _, x in lines]
    if sum(map(bool, spaced)) > max(count, len(lines) / 2):
        return [
            (n, [*filter(None, found.groups())] if found else line.split())
            for (n, line), found in zip(lines, spaced, strict=True)
        ]
    split = (
        next(csv.reader([line], delimiter=mark, skipinitialspace=True))
        if 2 * count > len(lines)
        else [line.strip('\t"')]
        for _, line in lines
    )
    return [(n, [cell.strip() for cell in cells]) for (n, _), cells in zip(lines, split, strict=True)]


def _aligned(header: Sequence[_Row], rows: Sequence[_Row], path: Path) -> Sequence[_Row]:
    """Adds a header cell for the index column, which R, and pandas in a table with spaces, leave out."""
    if not header or not header[-1][1][0]:
        return header
    (number, titles), firsts = header[-1], {cells[0] for _, cells in rows}
    if len(firsts) < len(rows) or not all(len(cells) == len(titles) + 1 and cells[-1] for _, cells in rows):
        return header
    if len(titles) > 1 and all(map(str.isdecimal, firsts)) and _label_column(header[-1:]) is not None:
        raise UsageError(f"{path}, line {number}: the header is a cell short, so give the unnamed column a title")
    return [*header[:-1], (number, ["", *titles])] if len(titles) == 1 else header


def _label_column(header: Sequence[_Row]) -> int | None:
    titles = [[normalised(cell) for cell in cells] for _, cells in header]
    return next((row.index(key) for row in titles[::-1] for key in LABEL_KEYS if key in row), None)


def _cell(row: _Row, column: int | None, path: Path, besides: int | None = None) -> str:
    number, cells = row
    rest = [cell for index, cell in enumerate(cells) if cell and index != besides and column in (None, index)]
    if len(rest) != 1:
        fault = "has no label" if not rest else "has several columns: call the labels' column `label` in a header"
        raise UsageError(f"{path}, line {number} {fault}")
    return rest[0]


def _file_column(header: Sequence[_Row], rows: Sequence[_Row], known: Collection[str], path: Path) -> int | None:
    """Returns the column that names the most files. Where files are called 1 and 2, an index or a label can seem to."""
    titles = [normalised(cell) for cell in header[-1][1]] if header and len([*filter(None, header[-1][1])]) else []
    is_table = any(len([*filter(None, cells)]) > 1 for _, cells in rows)
    has_titles = _label_column(header[-1:]) is not None
    scores = {}
    for column in range(max((len(cells) for _, cells in rows), default=0)):
        cells = {normalised(cells[column]) for _, cells in rows if column < len(cells)}
        title = "".join(titles[column : column + 1]) if has_titles else "any"
        may_be_stems = is_table and title and title not in LABEL_KEYS
        with_suffix = sum(cell.endswith(_FILE_SUFFIXES) for cell in cells)
        scores[column] = (with_suffix, len(cells & {*known}) if may_be_stems else 0)
    best = [column for column, score in scores.items() if score == max(scores.values()) and any(score)]
    if len(best) > 1:
        raise UsageError(f"{path}: several columns could name the files: add a header, with `label` above the labels")
    return next(iter(best), None)


def labels_by_file(path: Path, files: Sequence[Path], root: Path, reader: TextReader) -> dict[Path, str] | None:
    """Returns each file's label, or None if the list names no files.

    The list may give any end of a file's path, or the name without its suffix.
    """
    known = defaultdict(list)
    for file in files:
        parts = PurePosixPath(normalised(file.absolute().as_posix())).parts
        endings = {"/".join(parts[start:]).replace("//", "/") for start in range(len(parts))}
        for ending in endings | {normalised(file.stem)}:
            known[ending].append(file)

    def is_data(row: _Row) -> bool:
        cells = [*map(normalised, filter(None, row[1]))]
        has_a_value = any(NUMBER.fullmatch(cell) or cell.endswith(_FILE_SUFFIXES) for cell in cells)
        return any(cell in known for cell in cells) or (has_a_value and len(cells) > 1)

    rows = _rows(path, reader)
    start = next((index for index, row in enumerate(rows) if is_data(row)), len(rows))
    header = _aligned(rows[:start], rows[start:], path)
    if (place := _file_column(header, rows[start:], known, path)) is None:
        return None
    # im2rec's lists have an index, a label and a path.
    column, labels = 1 if path.suffix == ".lst" else _label_column(header), dict[Path, str]()
    for row in rows[start:]:
        name = "".join(row[1][place : place + 1])
        candidates = known.get(normalised(name), [])
        matches = [file for file in candidates if file == root / name] or candidates
        if not matches:
            raise UsageError(f"{path}, line {row[0]} names no file in {root}: {' '.join(row[1])[:100]}")
        label = _cell(row, column, path, place)
        if len(matches) > 1 or labels.setdefault(matches[0], label) != label:
            fault = "fits several files: give more of its path" if len(matches) > 1 else "has another label further up"
            raise UsageError(f"{path}, line {row[0]}: {name} {fault}")
    return labels


def labels_in_order(path: Path, count: int, classes: Classes, reader: TextReader) -> Sequence[Any]:
    """Returns one label for each of `count` samples."""
    labels: Any
    if path.suffix.lower() == ".npy":
        labels = np.atleast_1d(read_npy(path, "--labels"))
    elif path.suffix.lower() == ".npz":
        with array_rows(path) as arrays:
            key = next((key for key in LABEL_KEYS if key in arrays), next(iter(arrays)) if len(arrays) == 1 else None)
            if key is None:
                raise UsageError(f"--labels {path} holds {', '.join(arrays)}: call the labels `labels`")
            labels = list(arrays[key])
    elif packing_of(path) == "idx":
        with idx_rows(path) as rows:
            labels = list(rows)
    else:
        lines = _rows(path, reader)
        seen = Counter(cell for _, cells in lines for cell in set(cells))
        start = 0
        # A title or a header has no number, no class that is known, and nothing that comes again.
        while len(lines) - start > count and not any(
            NUMBER.fullmatch(cell) or classes.index(cell) is not None or seen[cell] > 1
            for cell in lines[start][1]
            if cell
        ):
            start += 1
        column = _label_column(_aligned(lines[:start], lines[start:], path))
        labels = classes.numbered([_cell(row, column, path) for row in lines[start:]], f"--labels {path}", reader.notes)
    if len(labels) != count:
        raise UsageError(f"--labels {path} has {len(labels)} labels, for {count} samples")
    return list(labels)

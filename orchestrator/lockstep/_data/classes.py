"""Reads the names of a model's classes, from `--classes` or from the model's config."""

import ast
import contextlib
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import UsageError, choices
from lockstep._base.text_files import TextReader

LABEL_KEYS = ("labels", "label", "targets", "target", "class", "category", "y")
NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_WHOLE = re.compile(r"[+-]?[0-9]+([.,]0*)?")
_TITLES = (*LABEL_KEYS, "name", "names", "classes")
_NUMBERED_LINES = (
    re.compile(r"\"?(?P<number>[0-9]+)\"?(?:\s*[:;,|=]\s*|[.)]?\s+)(?P<name>.+)"),
    re.compile(r"(?P<name>.+?)(?:\s*[:;,|=]\s*|\s+)\"?(?P<number>[0-9]+)\"?,?"),
)
# This maps each class's number to its names.
_Names = dict[int, list[str]]


def normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace("\\", "/").removeprefix("./").casefold().split())


def _unquoted(text: str) -> str:
    text = text.strip().rstrip(",;")
    return text[1:-1].replace('""', '"') if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _literal(text: str) -> Any:
    """Returns the dict or list that the text holds as JSON or Python, or None."""
    text = re.sub(r"\A\s*\w+\s*[=:]\s*(?=[\[{(])", "", text).strip()
    for parse in (json.loads, ast.literal_eval) if text[:1] in "[{(" else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return None


def _of_literal(value: Any, where: str) -> _Names:
    value = value.get("id2label", value) if isinstance(value, dict) else value
    pairs = [*(value.items() if isinstance(value, dict) else enumerate(value))]
    if all(type(number) is int for _, number in pairs) and isinstance(value, dict):
        pairs = [(number, name) for name, number in pairs]
    if not all(str(number).isdecimal() for number, _ in pairs) or isinstance(value, set):
        raise UsageError(f"{where} must map each class's number to its name, or be a list of names")
    # Keras's list gives each class an id and a name.
    return {int(n): [*map(str, names if isinstance(names, list | tuple) else [names])] for n, names in pairs}


def _counts_up(numbers: Sequence[int]) -> bool:
    return len(numbers) > 1 and min(numbers) in (0, 1) and sorted(numbers) == [*range(min(numbers), max(numbers) + 1)]


def _of_lines(lines: Sequence[str], count: int | None) -> _Names:
    for pattern in _NUMBERED_LINES:
        found = [pattern.fullmatch(line) for line in lines]
        rows = [match for match in found if match]
        # Only titles and a header may come before the numbered lines.
        if all(found[len(found) - len(rows) :]) and len(rows) == (count or len(rows)) > len(lines) / 2:
            numbers = [int(row["number"]) for row in rows]
            # The number may be a part of the name, as in `3 stars`. So a whole line names the class at its own place.
            if _counts_up(numbers):
                whole = dict(enumerate((_unquoted(row[0]) for row in rows), min(numbers)))
                return {n: [_unquoted(row["name"]), whole[n]] for n, row in zip(numbers, rows, strict=True)}
    has_header = len(lines) - 1 == count and normalised(_unquoted(lines[0])) in _TITLES
    return {index: [_unquoted(line)] for index, line in enumerate(lines[has_header:])}


def _read_names(path: Path, reader: TextReader, count: int | None) -> _Names:
    text = reader.read(path, "the class names")
    if isinstance(value := _literal(text), dict | list | tuple | set):
        names = _of_literal(value, f"--classes {path}")
    else:
        names = _of_lines([line.strip() for line in text.split("\n") if line.strip(" \t,;")], count)
    if count and len(names) != count:
        raise UsageError(f"--classes {path} has {len(names)} names, and the model has {count} classes")
    if not names or (count and count > 1 and not _counts_up([*names])):
        raise UsageError(f"--classes {path} must number the classes from 0, with no gaps")
    return names


@dataclass(frozen=True)
class Classes:
    """Maps the names of a model's classes to their indices."""

    # This is keyed by normalised name.
    indices: Mapping[str, int]
    # This is how many scores the model gives, if that is known.
    count: int | None
    # This is the file that the user gave, if the names are from one.
    path: Path | None = None
    counts_from_one: bool = False

    @staticmethod
    def read(path: Path | None, config: Mapping[str, Any], count: int | None, reader: TextReader) -> "Classes":
        names = _read_names(path, reader, count) if path else _of_literal(config.get("id2label") or {}, "id2label")
        first = 1 if path and min(names) == 1 else 0
        # ImageNet's lines hold an id and synonyms. A name that two classes share names neither.
        whole, parts = defaultdict(set), defaultdict(set)
        for number, name in ((number, name) for number, some in names.items() for name in some):
            whole[normalised(name.replace("_", " "))].add(number - first)
            synonyms = re.sub(r"^(n[0-9]{8})\s", r"\1,", name).split(",")
            for part in () if any(NUMBER.fullmatch(part.strip()) for part in synonyms) else synonyms:
                parts[normalised(part.replace("_", " "))].add(number - first)
        indices = {name: min(found) for name, found in (parts | whole).items() if len(found) == 1}
        return Classes(indices, count, path, counts_from_one=bool(first))

    def index(self, name: str) -> int | None:
        return self.indices.get(normalised(name.replace("_", " ")))

    def numbered(self, names: Sequence[str], where: str, notes: list[Diagnostic]) -> list[Any]:
        distinct = sorted(set(names))
        if all(self.index(name) is not None for name in distinct):
            return [self.index(name) for name in names]
        if all(map(_WHOLE.fullmatch, distinct)):
            numbers = [int(re.split("[.,]", name)[0]) for name in names]
            if self.counts_from_one and 0 not in numbers:
                raise UsageError(f"{where}: {self.path} counts from 1 and the model from 0: number both files from 0")
            return numbers
        if all(map(NUMBER.fullmatch, distinct)):
            return [*map(float, names)]
        are_unknown = not any(NUMBER.fullmatch(name) or self.index(name) is not None for name in distinct)
        if len(distinct) == self.count and are_unknown and not self.path:
            notes.append(Note.NUMBERED_CLASSES.of(first=distinct[0]))
            order = {name: index for index, name in enumerate(distinct)}
            return [order[name] for name in names]
        odd = next(name for name in distinct if self.index(name) is None and not NUMBER.fullmatch(name))
        advice = "Pass --classes, a file with a name of its own for each on a line, in the model's order"
        if choices(odd, self.indices).endswith("?"):
            advice = choices(odd, self.indices)
        elif self.path:
            advice = f"In {self.path}, {choices(odd, self.indices)}"
        raise UsageError(f"{where}: which of the model's classes is {odd!r}? {advice}")

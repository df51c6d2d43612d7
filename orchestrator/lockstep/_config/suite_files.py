"""Reads suite files, which multiply models by shapes, batch sizes and thread counts."""

import contextlib
import itertools
import math
import tomllib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep._base.errors import UsageError, choices
from lockstep._base.limits import SUITE_CASES
from lockstep._base.text import shape_text
from lockstep._base.text_files import read_text
from lockstep._config.case_names import name_with_file
from lockstep._config.options import Origin
from lockstep._config.scenarios import GenerationSpec, LoadSpec
from lockstep._config.specs import CaseSpec, TimingSpec
from lockstep._config.values import CODE, as_list, is_file_name

FORMAT = 1
_MOST_FILES = 1000
_BUILT_IN = Path(__file__).with_name("suites")
# These options may be set for a whole file too.
_SHARED_KEYS = (
    *("backends", "batch_size", "seed", "tolerance"),
    *(one.key for kind in (TimingSpec, LoadSpec, GenerationSpec) for one in kind.options().values()),
)
FILE_KEYS = ("format", "include", "models", *_SHARED_KEYS)
MODEL_KEYS = ("model", "name", *(one.key for one in CaseSpec.options().values()))
# A list under one of these keys, or in a table under it, gives a case for each of its values.
_SWEPT_TABLES = ("dims", "shapes")
_SWEPT_VALUES = {"batch_size": "batch"} | {
    key: key for key in ("threads", "prompt_tokens", "new_tokens", "max_latency", "instances")
}


def built_in_suites() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def _find(name: str, folder: Path) -> Path:
    if name in built_in_suites():
        return _BUILT_IN / f"{name}.toml"
    if not (folder / name).is_file():
        raise UsageError(f"{name!r} is neither a file nor a built-in suite: {choices(name, built_in_suites())}")
    return folder / name


def _checked(table: Any, keys: Collection[str], where: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"{where}must be a table")
    for key in table.keys() - keys:
        raise UsageError(f"{where}{key}: unknown key: {choices(key, keys)}")
    return table


def _sweeps(entry: Mapping[str, Any], where: str) -> dict[tuple[str, str], list[Any]]:
    """Returns the values of each swept size, keyed by its option and its name."""
    if not all(isinstance(entry.get(key, {}), dict) for key in _SWEPT_TABLES):
        raise UsageError(f"{where}dims and shapes must be tables")
    sweeps = {(key, name): as_list(sizes) for key in _SWEPT_TABLES for name, sizes in entry.get(key, {}).items()}
    sweeps |= {(key, title): as_list(entry[key]) for key, title in _SWEPT_VALUES.items() if key in entry}
    if empty := next((name for (_, name), values in sweeps.items() if not values), None):
        raise UsageError(f"{where}{empty}: the list is empty")
    return sweeps


@dataclass(frozen=True)
class _Entry:
    """Holds one [[models]] table, with the options that it inherits."""

    table: Mapping[str, Any]
    path: Path
    where: str

    @property
    def count(self) -> int:
        return math.prod(map(len, _sweeps(self.table, self.where).values()))


@contextlib.contextmanager
def _in_file(path: Path) -> Iterator[None]:
    try:
        yield
    except (UsageError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"{path}: {error}") from error
    except RecursionError:
        raise UsageError(f"{path}: it is nested too deeply") from None


def _cases(found: _Entry) -> Iterator[CaseSpec]:
    entry = dict(found.table)
    where = found.where
    origin = Origin(found.path.parent, where)
    model = entry.pop("model", None)
    name = entry.pop("name", "")
    sweeps = _sweeps(entry, where)
    if not isinstance(model, str) or not isinstance(name, str):
        raise UsageError(f"{where}needs `model`, which like `name` is text")
    base = CaseSpec.of(CODE.read(f"{where}model", model, origin) if is_file_name(model) else model)
    for values in itertools.product(*sweeps.values()):
        point, given = dict(zip(sweeps, values, strict=True)), dict(entry)
        given |= {key: {inner: x for (kind, inner), x in point.items() if kind == key} for key in _SWEPT_TABLES}
        given |= {key: value for (key, _), value in point.items() if key in _SWEPT_VALUES}
        spec = base.with_options(given, origin)
        point |= {("shapes", inner): shape_text([*shape]) for inner, shape in spec.inputs.shape.shapes.items()}
        # Only what is swept tells a case from its siblings.
        swept = [f"{key[1]}={value}" for key, value in point.items() if len(sweeps[key]) > 1]
        yield spec.updated(name=" ".join([name or base.name, *swept]))


class _Reader:
    """Gathers the entries of a file and of those that it includes, and counts their cases before any is made."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self._cases = 0
        self._files = 0

    def read(self, path: Path, inherited: dict[str, Any], including: tuple[Path, ...]) -> None:
        with _in_file(path):
            if path.resolve() in including:
                raise UsageError("it includes itself")
            self._files += 1
            if self._files > _MOST_FILES:
                raise UsageError(f"the suite includes more than the limit of {_MOST_FILES:,} files")
            table = tomllib.loads(read_text(path, "the suite"))
            if table.get("format", FORMAT) != FORMAT:
                raise UsageError(f"it has format {table['format']!r}, and this Lockstep reads format {FORMAT}")
            shared = {key: value for key, value in _checked(table, FILE_KEYS, "").items() if key in _SHARED_KEYS}
            # The including file has the last word, so that it can run a built-in suite on its own backends.
            for name in as_list(table.get("include", [])):
                self.read(_find(str(name), path.parent), shared | inherited, (*including, path.resolve()))
            for number, entry in enumerate(as_list(table.get("models", [])), 1):
                where = f"models entry {number} "
                self._add(_Entry(shared | _checked(entry, MODEL_KEYS, where) | inherited, path, where))

    def _add(self, entry: _Entry) -> None:
        self.entries.append(entry)
        self._cases += entry.count
        if self._cases > SUITE_CASES:
            raise UsageError(
                f"{entry.where}brings the suite to {self._cases:,} cases, over the limit of {SUITE_CASES:,}"
            )


def load_suite(name: str) -> list[CaseSpec]:
    path = _find(name, Path())
    reader = _Reader()
    reader.read(path, {}, ())
    cases: list[CaseSpec] = []
    for entry in reader.entries:
        with _in_file(entry.path):
            cases += _cases(entry)
    if not cases:
        raise UsageError(f"{path} has no cases: add a [[models]] table with `model = ...`")
    counts = Counter(case.name for case in cases)
    cases = [x.updated(name=name_with_file(x.name, x.model.source)) if counts[x.name] > 1 else x for x in cases]
    name, count = Counter(case.name for case in cases).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{path}: {count} cases are called {name!r}: give each model a `name` of its own")
    return cases

"""Suite files: TOML that multiplies models by shapes, batch sizes and thread counts."""

import itertools
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from lockstep._base.errors import UsageError, choices
from lockstep._base.files import given_path
from lockstep._base.text import shape_text
from lockstep._base.text_files import read_text
from lockstep._config.distributions import parse_distributions
from lockstep._config.preprocessing import Preprocessing
from lockstep._config.specs import CaseSpec, parse_gates, parse_preprocessing
from lockstep._engines.backends import parse_backends
from lockstep._onnx.shapes import ShapeRequest, parse_shape
from lockstep._workload.sources import case_name, file_of, is_file_name

FORMAT = 1
_PATHS = ("weights", "expected", "tokenizer", "labels", "classes")
_OF_IMAGES = {"resize", "crop", "mean", "std", "white", "channel_order"}
_BUILT_IN = Path(__file__).with_name("suites")

_OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Sweep = Annotated[list[PositiveInt], _OneOrMore, Field(min_length=1)]
_Names = Annotated[list[str], _OneOrMore]
_Figures = Annotated[list[float], _OneOrMore]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Settings(BaseModel):
    """Set for the whole file, or for one model."""

    model_config = ConfigDict(extra="forbid", strict=True)

    backends: _Names | None = None
    batch_size: _Sweep | None = None
    threads: _Sweep | None = None
    seed: NonNegativeInt | None = None
    warmup: NonNegativeInt | None = None
    iterations: PositiveInt | None = None
    max_time: Annotated[_Amount, Field(gt=0)] | None = None
    tolerance: _Amount | dict[str, _Amount] | None = None


class _Entry(_Settings):
    model: str
    name: str | None = None
    dims: dict[str, _Sweep] = {}
    shapes: dict[str, Annotated[_Names, Field(min_length=1)]] = {}
    weights: str | None = None
    output_names: _Names = []
    inputs: _Names = []
    expected: str | None = None
    rng: _Names = []
    tokenizer: str | None = None
    encoding: str | None = None
    resize: int | str | None = None
    crop: int | str | None = None
    mean: _Figures | None = None
    std: _Figures | None = None
    white: float | None = None
    channel_order: str | None = None
    labels: str | None = None
    classes: str | None = None
    metric: str | None = None
    min_accuracy: float | str | None = None
    max_drop: float | str | None = None
    unordered: _Names = []


class _File(_Settings):
    format: int = FORMAT
    include: _Names = []
    models: list[_Entry] = []


def built_in_suites() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def _locate(name: str, folder: Path) -> Path:
    if name in built_in_suites():
        return _BUILT_IN / f"{name}.toml"
    if not (folder / name).is_file():
        raise UsageError(f"{name!r} is neither a file nor a built-in suite: {choices(name, built_in_suites())}")
    return folder / name


def _explain(error: ValidationError) -> str:
    # A misspelt key is the likeliest cause of whatever else is wrong.
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    where = " ".join(f"entry {part + 1}" if isinstance(part, int) else part for part in first["loc"][:3])
    if first["type"] == "extra_forbidden":
        known = (_Entry if len(first["loc"]) > 1 else _File).model_fields
        return f"{where}: unknown key: {choices(str(first['loc'][-1]), known)}"
    return f"{where}: {first['msg'].lower()}"


def _read(path: Path, notes: list[str]) -> _File:
    try:
        table = tomllib.loads(read_text(path, "the suite", notes))
        if isinstance(version := table.get("format"), int) and version != FORMAT:
            raise UsageError(f"it has format {version}, and this Lockstep reads format {FORMAT}")
        return _File(**table)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(str(error)) from error
    except ValidationError as error:
        raise UsageError(_explain(error)) from error


def _existing(folder: Path, name: str | None) -> Path | None:
    path = None if name is None else given_path(name, folder)
    if path and not path.exists():
        raise UsageError(f"there is no file {path}")
    return path


def _with_function(folder: Path, name: str) -> str:
    """For file.py:function, or a plain path."""
    file = file_of(name)
    return f"{_existing(folder, str(file))}{name[name.rindex(':') :] if str(file) != str(Path(name)) else ''}"


def _cases(entry: _Entry, folder: Path) -> Iterator[CaseSpec]:
    axes: dict[tuple[str, str], list[Any]] = {("dim", name): sizes for name, sizes in entry.dims.items()}
    axes |= {("shape", name): list(map(parse_shape, texts)) for name, texts in entry.shapes.items()}
    axes |= {("run", name): sweep for name, sweep in (("batch", entry.batch_size), ("threads", entry.threads)) if sweep}
    is_file = is_file_name(entry.model)
    tolerances: Any = {None: entry.tolerance} if isinstance(entry.tolerance, int | float) else entry.tolerance or {}
    given: dict[str, Any] = {"seed": entry.seed, "max_time_s": entry.max_time, "encoding": entry.encoding}
    given |= {name: _existing(folder, getattr(entry, name)) for name in _PATHS}
    given |= parse_gates(entry.min_accuracy, entry.max_drop, has_metric=bool(entry.metric))
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        # Only what is swept tells a case from its siblings.
        swept = [
            f"{key[1]}={shape_text(v) if key[0] == 'shape' else v}" for key, v in point.items() if len(axes[key]) > 1
        ]
        stem = entry.name or case_name(entry.model)
        shapes, dims = ({name: v for (kind, name), v in point.items() if kind == wanted} for wanted in ("shape", "dim"))
        yield CaseSpec(
            name=" ".join([stem, *swept]),
            model=_with_function(folder, entry.model) if is_file else entry.model,
            backends=parse_backends(entry.backends or [], folder),
            shape=ShapeRequest(shapes, dims, point.get(("run", "batch"))),
            output_names=tuple(entry.output_names),
            inputs=tuple(filter(None, (_existing(folder, name) for name in entry.inputs))),
            distributions=parse_distributions(entry.rng),
            images=parse_preprocessing(entry.model_dump(include=_OF_IMAGES), Preprocessing()),
            metric=entry.metric and _with_function(folder, entry.metric),
            tolerances=tolerances,
            unordered=tuple(entry.unordered),
            threads=point.get(("run", "threads")),
            warmup=entry.warmup,
            iterations=entry.iterations,
            **{name: value for name, value in given.items() if value is not None},
        )


def _load(path: Path, inherited: dict[str, Any], including: tuple[Path, ...], notes: list[str]) -> list[CaseSpec]:
    try:
        if path.resolve() in including:
            raise UsageError("it includes itself")
        file = _read(path, notes)
        # The including file has the last word, so that it can run a built-in suite on its own backends.
        shared = {name: getattr(file, name) for name in file.model_fields_set & set(_Settings.model_fields)}
        cases = []
        for name in file.include:
            cases += _load(_locate(name, path.parent), shared | inherited, (*including, path.resolve()), notes)
        for entry in file.models:
            unset = {name: value for name, value in shared.items() if name not in entry.model_fields_set}
            cases += _cases(entry.model_copy(update=unset | inherited), path.parent)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    return cases


def load_suite(name: str, notes: list[str] | None = None) -> list[CaseSpec]:
    path = _locate(name, Path())
    cases = _load(path, {}, (), [] if notes is None else notes)
    if not cases:
        raise UsageError(f"{path} has no cases: add a [[models]] table with `model = ...`")
    name, count = Counter(case.name for case in cases).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{path}: {count} cases are called {name!r}: give each model a `name` of its own")
    return cases

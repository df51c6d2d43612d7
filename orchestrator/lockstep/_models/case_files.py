"""Finds the user's files that a case reads, to tell whether it has changed and to take it to another machine."""

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lockstep._base.files import find_files
from lockstep._base.python_files import with_bases
from lockstep._config.specs import CaseSpec
from lockstep._config.values import file_of, is_file_name, with_file_moved
from lockstep._engines.backends import Backend
from lockstep._engines.discovery import engine_named, model_formats
from lockstep._models.hub import FOR_DATA
from lockstep._models.sources import format_of
from lockstep._models.transforms import service_sources
from lockstep._onnx.model import load_model
from lockstep_common.manifest import EngineManifest
from lockstep_proto._blobs import file_sha256


def whole_path(path: Path) -> Path:
    """Makes a path absolute and keeps its links, since files are found beside a link and not beside its target."""
    whole = path.absolute()
    last = max((index for index, part in enumerate(whole.parts) if part == ".."), default=0)
    return Path(os.path.realpath(Path(*whole.parts[: last + 1])), *whole.parts[last + 1 :])


def _moved(value: Any, move: Callable[[Path], Path]) -> Any:
    if isinstance(value, Path):
        return move(value)
    if isinstance(value, Backend) and value.adapter_wheel:  # Its engine lies in the wheel, and on no machine.
        return dataclasses.replace(
            _moved(dataclasses.replace(value, engine=None, adapter_wheel=None), move), engine=value.engine
        )
    if isinstance(value, EngineManifest):
        return engine_named(value.name)
    if isinstance(value, tuple):
        return tuple(_moved(part, move) for part in value)
    if isinstance(value, Mapping):
        return {key: _moved(part, move) for key, part in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **{name: _moved(part, move) for name, part in vars(value).items()})
    return value


def with_paths_moved(spec: CaseSpec, move: Callable[[Path], Path]) -> CaseSpec:
    """Returns the spec with every path moved, and with the engines of this machine."""
    source, metric = spec.model.source, spec.check.metric
    moved: CaseSpec = _moved(spec, move)
    source = with_file_moved(source, move) if is_file_name(source) else source
    return moved.updated(source=source, metric=metric and with_file_moved(metric, move))


class CaseFiles:
    """Hashes each file once, however many cases read it."""

    def __init__(self) -> None:
        self._known: dict[Path, dict[Path, str]] = {}
        self._engines: dict[Path, list[str]] = {}

    def of_engine(self, engine: EngineManifest) -> list[str]:
        """Returns the hashes of an engine's code and manifest."""
        if engine.folder not in self._engines:
            self._engines[engine.folder] = service_sources(engine)
        return self._engines[engine.folder]

    def of(self, spec: CaseSpec) -> dict[Path, str]:
        """Returns the hashes of a case's files by absolute path. What cannot be read is left for the run to report."""
        named: list[Path] = []

        def note(path: Path) -> Path:
            named.append(whole_path(path))
            return path

        with_paths_moved(spec, note)
        if is_file_name(spec.model.source):
            model = whole_path(file_of(spec.model.source))
            folders = model.parents[: 2 if model.parent.name == "onnx" else 1]
            named += [folder / name for folder in folders for name in FOR_DATA]
        for path in named:
            if path not in self._known:
                self._known[path] = {}
                with contextlib.suppress(Exception):
                    self._known[path].update(_with_what_it_needs(path))
        return {file: sha256 for path in named for file, sha256 in self._known[path].items()}


def _with_what_it_needs(path: Path) -> Iterator[tuple[Path, str]]:
    if path.is_dir():
        for file in filter(Path.is_file, find_files(path, None, Counter())):
            with contextlib.suppress(OSError):
                yield file, file_sha256(file)
        return
    yield path, file_sha256(path)
    if path.suffix == ".py":  # It may be a config too, and then has bases.
        yield from ((file.path, file.sha256) for file in with_bases(path, "mmpretrain"))
    elif (kind := format_of(str(path))) == "onnx":  # A model may have any suffix.
        yield from ((file.path, file.sha256) for file in load_model(path).files[1:])
    elif known := model_formats().get(kind):
        yield from ((file, file_sha256(file)) for file in known.companions_of(path))

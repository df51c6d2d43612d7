"""Opens what the option `model` names: a file in any format that the backend's engine reads, or an export."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.errors import UsageError
from lockstep._base.tensor_files import read_npz
from lockstep._base.text_files import read_text
from lockstep._engines.backends import Backend
from lockstep._engines.discovery import engines, model_formats
from lockstep._models.exports import is_export, unpacked
from lockstep._models.sources import format_of
from lockstep._onnx.model import ModelInput

EXPORT = "export"
_FORMAT = 1
_SETTINGS = "model.json"


@dataclass(frozen=True)
class Build:
    path: Path
    format: str
    # These are the settings of the export that it lies in, and that export's library of custom operators.
    saved: Mapping[str, Any] = field(default_factory=dict)
    library: Path | None = None

    @property
    def settings(self) -> dict[str, str]:
        return {EXPORT: json.dumps(self.saved)} if self.saved else {}


def _saved(folder: Path, backend: Backend) -> dict[str, Any]:
    try:
        saved = json.loads(read_text(folder / _SETTINGS, "the export's settings"))
    except ValueError as error:
        raise UsageError(f"{folder / _SETTINGS} is not JSON, or is truncated: {error}") from error
    if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
        raise UsageError(f"{folder / _SETTINGS} is not in format {_FORMAT}, which this Lockstep reads")
    # The first exports name no engine, but list its package.
    packages = [] if "engine" in saved else read_text(folder / "versions.txt", "the export's versions").split()
    makers = [
        engine.family
        for engine in engines().values()
        if saved.get("engine") in engine.source_folders or any(line.startswith(engine.package) for line in packages)
    ]
    if makers and backend.engine and backend.engine.family not in makers:
        raise UsageError(f"{folder} is an export for {makers[0]}, not {backend.engine.name}")
    return saved


def open_build(backend: Backend) -> Build:
    path = backend.model
    assert path
    if is_export(path):
        return Build((path if path.is_dir() else unpacked(path)) / "model.onnx", "onnx")
    if not path.is_dir():
        build = Build(path, format_of(str(path)))
    elif not (path / _SETTINGS).exists():
        inner = next((one.parent for one in sorted(path.glob(f"*/{_SETTINGS}"))), None)
        raise UsageError(f"{path} is a folder, but no export" + (f": name one backend's, as {inner}" if inner else ""))
    elif "model" in (saved := _saved(path, backend)):
        library = path / saved["library"] if saved.get("library") else None
        build = Build(path / saved["model"], format_of(str(path / saved["model"])), saved, library)
    else:
        build = Build(path, EXPORT, saved)
    if backend.engine and build.format not in ("onnx", *backend.engine.formats):
        raise UsageError(f"{path} is {model_formats()[build.format].title}, which {backend.engine.name} does not read")
    return build


def export_artifact(build: Build) -> Artifact:
    """Returns all of an export's files, of which its settings come first."""
    found = (path for path in build.path.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    names = sorted(path.relative_to(build.path).as_posix() for path in found if not path.name.startswith("."))
    names.sort(key=lambda name: name != _SETTINGS)
    return Artifact(EXPORT, [ArtifactFile.of(build.path / name, name) for name in names])


def export_signature(build: Build) -> tuple[tuple[ModelInput, ...], tuple[str, ...]]:
    """Returns an export's inputs and outputs. Most engines' exports take only the shapes that they were made for."""
    timed = build.saved.get("timed_inputs")
    if timed is None:
        arrays = read_npz(build.path / "inputs.npz", "the export's inputs")
        timed = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
    is_native = build.saved.get("native", {}).get("format") not in (None, "aoti", "recording")
    free: Any = "all" if is_native else build.saved.get("free_axes", {})

    def dims(name: str) -> tuple[int | str, ...]:
        return tuple("" if axis in free.get(name, ()) else size for axis, size in enumerate(timed[name][1]))

    names = build.saved.get("inputs", timed)
    inputs = [ModelInput(name, timed[name][0], None if free == "all" else dims(name)) for name in names]
    # MegEngine's export has each output's dtype and shape after its name.
    return tuple(inputs), tuple(one if isinstance(one, str) else one[0] for one in build.saved["outputs"])


def smaller_buckets(export: Artifact) -> Iterator[tuple[dict[str, tuple[int, ...]], Artifact]]:
    """Yields the shapes and the files of each bucket that lies in a folder of an export, the smallest first."""
    names = dict(zip(*(json.loads(export.settings[key]) for key in ("own_inputs", "inputs")), strict=True))
    for folder in json.loads(export.settings[EXPORT]).get("builds", ["."])[:-1]:
        own = (file for file in export.files if file.name.startswith(f"{folder}/"))
        files = [replace(file, name=file.name.removeprefix(f"{folder}/")) for file in own]
        files.sort(key=lambda file: file.name != _SETTINGS)
        if not files or files[0].name != _SETTINGS:
            raise UsageError(f"{export.files[0].path.parent} lacks {folder}/{_SETTINGS}")
        text = read_text(files[0].path, "the export's settings")
        shapes = {names[name]: tuple(shape) for name, (_, shape) in json.loads(text)["timed_inputs"].items()}
        yield shapes, replace(export, files=files, settings={**export.settings, EXPORT: text})

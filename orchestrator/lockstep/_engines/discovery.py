"""Finds the engines that exist, and reads each one's manifest without importing it."""

import functools
import hashlib
import importlib.util
import os
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from lockstep._base.errors import UsageError, choices
from lockstep_common.manifest import EngineManifest, ModelFormat, read_manifest

ENTRY_POINTS = "lockstep.engines"


def package_folder(name: str) -> Path:
    """Returns the folder of an installed package, and runs none of its code."""
    first, *rest = name.split(".")
    if not (spec := importlib.util.find_spec(first)) or not spec.submodule_search_locations:
        raise UsageError(f"there is no package {first}, which an entry point of {ENTRY_POINTS} names")
    return Path(next(iter(spec.submodule_search_locations)), *rest)


def _folders() -> Iterator[tuple[Path, str]]:
    """Yields each engine's folder and name. A later one replaces an earlier one of the same name."""
    own = package_folder("lockstep_services")
    yield from ((path.parent, path.parent.name.replace("_", "-")) for path in sorted(own.glob("*/*/engine.toml")))
    yield from ((package_folder(point.module), point.name) for point in metadata.entry_points(group=ENTRY_POINTS))
    for folder in filter(None, os.environ.get("LOCKSTEP_ENGINE_PATH", "").split(os.pathsep)):
        yield from ((path.parent, path.parent.name) for path in sorted(Path(folder).glob("*/engine.toml")))


@functools.cache
def engines_and_tools() -> dict[str, EngineManifest]:
    try:
        found = {name: read_manifest(folder, name) for folder, name in _folders()}
    except ValueError as error:
        raise UsageError(str(error)) from error
    return {engine.name: engine for engine in sorted(found.values(), key=lambda one: (one.order is None, one.order))}


def engines() -> dict[str, EngineManifest]:
    return {name: engine for name, engine in engines_and_tools().items() if engine.runs_models}


def engine_named(name: str) -> EngineManifest:
    if name not in engines():
        raise UsageError(f"unknown engine {name!r}: {choices(name, engines())}")
    return engines()[name]


def family_of(name: str) -> str:
    """Returns the engine whose code this one runs. A service elsewhere may have an engine that is not known here."""
    return engines()[name].family if name in engines() else name


def own_code_sha256(engine: EngineManifest) -> str | None:
    """Hashes the engine's folder, unless that only adapts a package whose version says what ran."""
    if engine.family == engine.name and engine.folder.is_relative_to(package_folder("lockstep_services")):
        return None
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(engine.folder.rglob("*.py")))).hexdigest()


def sums_in_half(name: str) -> bool:
    return name in engines() and engines()[name].sums_in_half


def model_formats() -> dict[str, ModelFormat]:
    """Returns every format besides ONNX, as the first engine that reads it describes it."""
    declared = [pair for engine in engines().values() for pair in engine.formats.items()]
    return {name: next((one for key, one in declared if key == name and one.title), own) for name, own in declared}


def exporting_engine() -> str:
    """Returns the name of the engine that exports other formats to ONNX."""
    return next(name for name, one in engines().items() if any(x.exports_onnx for x in one.formats.values()))


def plain_engine() -> EngineManifest:
    """Returns the engine that measures rounding."""
    return next(engine for engine in engines().values() if engine.plain_options is not None)


def worker_sources(engine: EngineManifest) -> Iterator[tuple[Path, str]]:
    """Yields each of Lockstep's files that this engine's service may use, with its place in an image."""
    services = package_folder("lockstep_services")
    patterns = [(package_folder(name), "*.py", name) for name in ("lockstep_common", "lockstep_proto")]
    patterns += [
        (folder, "**/*", f"lockstep_services/engines/{name}") for name, folder in engine.source_folders.items()
    ]
    for pattern in ("*.py", "engines/*.py", "engine_api/*.py", "server/*.py", "worker/*.py", "tools/**/*.py"):
        patterns.append((services, pattern, "lockstep_services"))
    for folder, pattern, target in patterns:
        for path in sorted(folder.glob(pattern)):
            if path.is_file() and "__pycache__" not in path.parts:
                yield path, f"{target}/{path.relative_to(folder)}"

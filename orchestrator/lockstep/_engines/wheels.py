"""Reads a user's own wheel, which holds either a build of an engine or a package that adds an engine to Lockstep."""

import hashlib
import shutil
import zipfile
from configparser import Error as ConfigError
from configparser import RawConfigParser
from dataclasses import dataclass
from pathlib import Path

from lockstep._base.cache import build_once, cache_root, is_built
from lockstep._base.errors import UsageError
from lockstep._engines.discovery import ENTRY_POINTS
from lockstep_common.manifest import EngineManifest, read_manifest


@dataclass(frozen=True)
class Wheel:
    path: Path
    name: str
    version: str
    sha256: str
    # These are the folders at its top.
    packages: tuple[str, ...] = ()


def read_wheel(path: Path) -> Wheel:
    from packaging.utils import InvalidWheelFilename, parse_wheel_filename

    try:
        name, version, _, _ = parse_wheel_filename(path.name)
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            packages = {member.partition("/")[0] for member in zipfile.ZipFile(file).namelist()}
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except (InvalidWheelFilename, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is no wheel, or has been renamed: {error}") from error
    return Wheel(path, name, str(version), sha256, tuple(sorted(packages)))


def _copy_folder(sha256: str) -> Path:
    return cache_root() / "models" / f"wheel-{sha256[:16]}"


def keep_copy(wheel: Wheel) -> None:
    """Keeps the wheel in the cache, since the next build may replace it and a report may still name it."""
    build_once(_copy_folder(wheel.sha256), lambda folder: shutil.copy(wheel.path, folder))


def kept_copy(sha256: str, name: str) -> Path | None:
    path = _copy_folder(sha256) / name
    return path if is_built(path.parent) and path.is_file() else None


def engine_in(wheel: Wheel, name: str) -> EngineManifest | None:
    """Returns the engine of this name that the wheel adds to Lockstep, if it adds one."""
    points = RawConfigParser()
    with zipfile.ZipFile(wheel.path) as archive:
        try:
            for member in (one for one in archive.namelist() if one.endswith(".dist-info/entry_points.txt")):
                points.read_string(archive.read(member).decode())
            if not (module := points.get(ENTRY_POINTS, name, fallback="")):
                return None
            folder = build_once(cache_root() / "models" / f"engine-{wheel.sha256[:16]}", archive.extractall)
            return read_manifest(folder.joinpath(*module.split(".")), name)
        except (ValueError, ConfigError, zipfile.BadZipFile) as error:
            raise UsageError(f"{wheel.path}: {error}") from error

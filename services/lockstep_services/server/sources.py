"""Hashes the source files that a compiled model depends on, for the key of the compile cache."""

from collections.abc import Iterable
from pathlib import Path

from lockstep_proto._blobs import file_sha256

_SHARED_FOLDERS = [Path(__file__).parents[1] / name for name in ("server", "worker", "engine_api")]


def _is_source(relative: Path) -> bool:
    return not any(part == "__pycache__" or part.startswith(".") for part in relative.parts)


def source_hashes(engine_folders: Iterable[Path]) -> list[str]:
    """Returns the hash of each file in the engine's folders and in the code that all engines share."""
    return [
        file_sha256(path)
        for folder in (*engine_folders, *_SHARED_FOLDERS)
        for path in sorted(folder.rglob("*"))
        if path.is_file() and _is_source(path.relative_to(folder))
    ]

"""Both ends of the wire address files by their content, with these helpers."""

import hashlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

CHUNK_BYTES = 1 << 20


def read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    for chunk in read_chunks(path):
        digest.update(chunk)
    return digest.hexdigest()


def inside(folder: Path, relative: str) -> Path:
    """Returns the path of an artifact's file. Raises ValueError for a path that would leave the folder."""
    path = PurePosixPath(relative)
    if not path.parts or path.is_absolute() or ".." in path.parts or "\0" in relative:
        raise ValueError(f"the path {relative!r} does not lie inside its folder")
    return folder.joinpath(*path.parts)

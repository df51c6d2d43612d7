"""Describes files as they are sent to a service, which knows each by its hash."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from lockstep_proto._blobs import file_sha256

_ahead: dict[tuple[int, ...], Future[str]] = {}


def _version(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns


def hash_ahead(path: Path) -> None:
    """Hashes a file in another thread. The next `ArtifactFile.of` takes the result, unless the file has changed."""
    future = _ahead[_version(path)] = Future[str]()

    def compute() -> None:
        try:
            future.set_result(file_sha256(path))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=compute, daemon=True).start()


@dataclass(frozen=True)
class ArtifactFile:
    name: str
    path: Path
    sha256: str
    # This tells the file that was hashed from a later one at the same path.
    version: tuple[int, ...] = field(default=(), compare=False)

    @staticmethod
    def of(path: Path, name: str = "") -> "ArtifactFile":
        version = _version(path)
        future = _ahead.pop(version, None)
        return ArtifactFile(name or path.name, path, future.result() if future else file_sha256(path), version)

    def is_unchanged(self) -> bool:
        return self.path.exists() and _version(self.path) == self.version

    def neighbour(self, path: Path) -> "ArtifactFile":
        """Returns another file, named so that a service puts it into the same folder as this one."""
        return ArtifactFile.of(path, Path(self.name).with_name(path.name).as_posix())

    @staticmethod
    def digest_of(files: Sequence["ArtifactFile"]) -> str:
        hashes = [file.sha256 for file in files]
        return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


@dataclass(frozen=True)
class Artifact:
    """Holds a model's files in one format, with the settings that a service needs to open them."""

    format: str
    # The first is the one to open.
    files: Sequence[ArtifactFile]
    settings: Mapping[str, str] = field(default_factory=dict)
    # The model takes these inputs in other types than the case's own model, as a float16 copy does.
    input_dtypes: Mapping[str, str] = field(default_factory=dict)

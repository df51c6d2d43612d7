"""Describes files as they are sent to a service, which knows each by its hash."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lockstep_proto._blobs import file_sha256


@dataclass(frozen=True)
class ArtifactFile:
    name: str
    path: Path
    sha256: str

    @staticmethod
    def of(path: Path, name: str = "") -> "ArtifactFile":
        return ArtifactFile(name or path.name, path, file_sha256(path))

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

"""Defines the settings that a service was started with."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lockstep_common.manifest import EngineManifest


@dataclass(frozen=True)
class Settings:
    """Holds what the command line says, and the manifest of the engine that it names."""

    engine: EngineManifest
    python: str
    cache: Path
    scratch: Path
    options: Mapping[str, str]
    # Every worker starts with these variables.
    environment: Mapping[str, str]
    # Its one client has started it, and sees the same files.
    reads_paths: bool = False
    # Its one client takes one lease after another.
    is_kept: bool = False

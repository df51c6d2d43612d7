"""What a service was started with."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    engine_folder: Path
    python: str
    cache: Path
    scratch: Path
    options: Mapping[str, str]
    # The variables that its workers inherit.
    environment: Mapping[str, str]

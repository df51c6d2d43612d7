"""Describes what the readers of data need of a model's own processors. Those run in a service."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from lockstep_proto._tensors import Array, Tensors

PROCESSOR_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt"),
)


class Processor(Protocol):
    @property
    def settings(self) -> Mapping[str, Any]:
        """Holds its `name`, and what else the service says of it."""

    def __call__(self, sample: Array) -> Tensors: ...


class Processors(Protocol):
    """Its methods raise BackendFailure, which is `unsupported` if transformers cannot use the files."""

    def open(self, kind: str, files: Sequence[Path], example: Array) -> Processor:
        """`kind` is "images", or the class of an audio feature extractor."""

    def tokenizer(self, files: Sequence[Path], *, names_class: bool) -> Path:
        """Returns a tokenizer.json in which every setting of these files is applied."""


def files_in(folders: Sequence[Path], names: Sequence[str]) -> list[Path]:
    """Returns each of these files that exists, from the first of the folders that has it."""
    found = (next(filter(Path.is_file, (folder / name for folder in folders)), None) for name in names)
    return [path for path in found if path]

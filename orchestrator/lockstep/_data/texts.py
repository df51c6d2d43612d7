"""Turns text into a model's inputs, through its own tokenizer."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import BertWordPieceTokenizer, Tokenizer

from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.text_files import read_config, read_text
from lockstep._config.specs import ShapeRequest
from lockstep._data.processors import TOKENIZER_FILES, Processors, files_in
from lockstep._onnx.model import Model
from lockstep._onnx.shapes import Shapes, expected_text, is_open
from lockstep_proto._tensors import Array

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json")
# A tokenizer without a limit gives a huge number for one.
_NO_LIMIT = 1_000_000


def _read_tokenizer(path: Path) -> Tokenizer:
    text = read_text(path, "the tokenizer")
    try:
        if path.suffix != ".txt":
            return Tokenizer.from_str(text)
        vocabulary = {line.rstrip(): index for index, line in enumerate(text.removesuffix("\n").split("\n"))}
        tokenizer = Tokenizer.from_str(BertWordPieceTokenizer(vocabulary).to_str())
    except Exception as error:  # The library raises nothing narrower.
        raise UsageError(f"{path} is no tokenizer, or is truncated: {error}") from error
    tokenizer.enable_padding(pad_id=vocabulary.get("[PAD]", 0))
    return tokenizer


def load_tokenizer(given: Path | None, folders: Sequence[Path], processors: Processors) -> Tokenizer:
    """Has transformers load the tokenizer if a config describes it. A file on its own says all that there is."""
    folders = [given if given.is_dir() else given.parent] if given else folders
    path = given if given and not given.is_dir() else next(iter(files_in(folders, _VOCABULARIES)), None)
    if not path:
        raise UsageError(
            "text needs a tokenizer, but no tokenizer.json or vocab.txt lies beside the model: pass --tokenizer"
        )
    own = read_config(folders, "tokenizer_config.json")
    names_class = bool(own.get("tokenizer_class") or read_config(folders, "config.json").get("model_type"))
    if path.name not in _VOCABULARIES or not (own or (names_class and path.name != "tokenizer.json")):
        return _read_tokenizer(path)
    # transformers would prefer tokenizer.json to the vocabulary that the user has named.
    names = [name for name in ("config.json", *TOKENIZER_FILES) if name != "tokenizer.json" or name == path.name]
    try:
        return _read_tokenizer(processors.tokenizer(files_in(folders, names), names_class=names_class))
    except BackendFailure as failure:
        if failure.status != "unsupported":
            raise
        raise UsageError(f"the tokenizer in {path.parent} cannot be used: {failure.message}") from failure


def most_tokens(folders: Sequence[Path]) -> int:
    """Returns the length that the model's configs allow."""
    config = read_config(folders, "config.json")
    limits = [config.get(key) for key in ("max_position_embeddings", "n_positions")]
    limits.append(read_config(folders, "tokenizer_config.json").get("model_max_length"))
    return min([_NO_LIMIT, *(limit for limit in limits if isinstance(limit, int) and limit > 0)])


def _role(name: str) -> str:
    marks = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions"}
    return next((role for mark, role in marks.items() if mark in name.lower()), "ids")


class TextInputs:
    def __init__(self, model: Model, shapes: Shapes, load: Callable[[], Tokenizer]) -> None:
        self._specs = [spec for spec in model.inputs if len(shapes.by_input[spec.name]) == 2]
        # The text is an encoder's input, and its decoder gets generated tokens.
        self._specs = [spec for spec in self._specs if not spec.name.startswith("decoder_")] or self._specs
        tokens = [spec for spec in self._specs if _role(spec.name) == "ids" and "int" in spec.dtype]
        if len(tokens) != 1:
            takes = ", ".join(f"{spec.name!r} as {expected_text(spec)}" for spec in model.inputs) or "nothing"
            raise UsageError(f"--inputs are text, but the model takes {takes}, and not one input of token ids")
        self._specs = [spec for spec in self._specs if _role(spec.name) != "ids" or spec is tokens[0]]
        self.batch_size, self.length = shapes.by_input[tokens[0].name]
        self.names = [spec.name for spec in self._specs]
        self._tokenizer = load()
        # The tokenizer keeps its own sides and its token for padding.
        self._padding: dict[str, Any] = {**(self._tokenizer.padding or {}), "pad_to_multiple_of": None}
        self.fills = {tokens[0].name: self._padding.get("pad_id", 0)}
        self.pads_at_start = self._padding.get("direction") == "left"
        self.limit_to(self.length, self.length)

    def takes_any_length(self, request: ShapeRequest) -> bool:
        return all(is_open(spec, 1, request) for spec in self._specs)

    def limit_to(self, shortest: int, longest: int) -> None:
        self.length = longest
        side = (self._tokenizer.truncation or {}).get("direction", "right")
        self._tokenizer.enable_truncation(longest, direction=side)
        self._tokenizer.enable_padding(**{**self._padding, "length": shortest})

    @property
    def tokenizer_json(self) -> str:
        """Returns the tokenizer, with the padding and the truncation that were used."""
        return str(self._tokenizer.to_str())

    def tensors(self, text: str) -> tuple[dict[str, Array], bool]:
        """Returns the inputs for a text, and whether it was cut short."""
        encoded = self._tokenizer.encode(text)
        values = {role: getattr(encoded, role) for role in ("ids", "attention_mask", "type_ids")}
        # Positions count from the first token, also after padding on the left.
        values["positions"] = (np.arange(len(encoded.ids)) - np.argmax(encoded.attention_mask)).clip(0)
        inputs = {spec.name: np.array(values[_role(spec.name)], spec.dtype) for spec in self._specs}
        return inputs, bool(encoded.overflowing)

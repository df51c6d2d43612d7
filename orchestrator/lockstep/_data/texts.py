"""Turns text into a model's inputs, through its own tokenizer."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tokenizers import BertWordPieceTokenizer, Tokenizer

from lockstep._base.errors import UsageError
from lockstep._base.text_files import read_config, read_text
from lockstep._onnx.model import Model
from lockstep._onnx.shapes import Shapes, expected_text
from lockstep_proto._tensors import Array


def load_tokenizer(given: Path | None, folders: Sequence[Path]) -> tuple[Tokenizer, int]:
    """Returns the tokenizer, and the id of the token that pads."""
    folders = [given if given.is_dir() else given.parent] if given else folders
    candidates = (folder / name for name in ("tokenizer.json", "vocab.txt") for folder in folders)
    known = [path for path in candidates if path.exists()]
    if not (path := given if given and not given.is_dir() else next(iter(known), None)):
        raise UsageError(
            "text needs a tokenizer, but no tokenizer.json or vocab.txt lies beside the model: pass --tokenizer"
        )
    text = read_text(path, "the tokenizer")
    config = read_config(folders, "tokenizer_config.json")
    try:
        if path.suffix == ".txt":
            vocabulary = {line.rstrip(): index for index, line in enumerate(text.removesuffix("\n").split("\n"))}
            bert = BertWordPieceTokenizer(vocabulary, lowercase=config.get("do_lower_case", True))
            tokenizer = Tokenizer.from_str(bert.to_str())
        else:
            tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise UsageError(f"{path} is no tokenizer, or is truncated: {error}") from error
    token = config.get("pad_token") or ""
    pad = tokenizer.token_to_id(token.get("content", "") if isinstance(token, dict) else token)
    return tokenizer, (tokenizer.padding or {}).get("pad_id", 0) if pad is None else pad


def _role(name: str) -> str:
    marks = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions"}
    return next((role for mark, role in marks.items() if mark in name.lower()), "ids")


class TextInputs:
    def __init__(self, model: Model, shapes: Shapes, tokenizer: Path | None, folders: Sequence[Path]) -> None:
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
        self._tokenizer, pad = load_tokenizer(tokenizer, folders)
        self._tokenizer.enable_truncation(self.length)
        self._tokenizer.enable_padding(pad_id=pad, length=self.length)

    def tensors(self, text: str) -> tuple[dict[str, Array], bool]:
        """Returns the inputs for a text, and whether it was cut short."""
        encoded = self._tokenizer.encode(text)
        values = {role: getattr(encoded, role) for role in ("ids", "attention_mask", "type_ids")}
        values["positions"] = range(self.length)
        inputs = {spec.name: np.array(values[_role(spec.name)], spec.dtype) for spec in self._specs}
        return inputs, bool(encoded.overflowing)

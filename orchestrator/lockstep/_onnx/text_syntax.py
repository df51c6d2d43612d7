"""Reads a model that is written in ONNX's text syntax."""

import hashlib
import itertools
import re
from pathlib import Path

import onnx
import onnx.parser
from google.protobuf.message import DecodeError

from lockstep._base.cache import cached_file
from lockstep._base.errors import UsageError
from lockstep._base.limits import GRAPH_DEPTH, too_deep
from lockstep._base.text_files import read_text

SUFFIXES = (".onnxtxt", ".onnxtext")
# A text without a header gets this opset, which every engine reads.
_OPSET = 20
# Each graph lies within two brackets, and its values and types within a few more.
_MOST_OPEN_BRACKETS = 2 * GRAPH_DEPTH + 16


def stored(name: str, model: onnx.ModelProto) -> Path:
    """Returns the file in the cache that holds a model which Lockstep has made."""
    data = model.SerializeToString()
    return cached_file(f"{name}-{hashlib.sha256(data).hexdigest()[:12]}", "model.onnx", lambda: data)


def _reason(error: Exception) -> str:
    given = error.args[0] if error.args else ""
    text = given.decode(errors="replace") if isinstance(given, bytes) else str(given)
    place = re.search(r"\(line: (\d+) column: (\d+)\)", text)
    cause = text.strip().rpartition("\n")[2][:300]
    return f", line {place[1]}, column {place[2]}: {cause}" if place else f": {cause}"


def _most_open_brackets(text: str) -> int:
    marks = re.findall(r'"(?:[^"\\]|\\.)*"|#.*|=>|([][(){}<>])', text)
    return max(itertools.accumulate(1 if mark in "[({<" else -1 for mark in marks if mark), default=0)


def as_binary(path: Path) -> Path:
    """Returns an ONNX file that holds the model of a text."""
    text = read_text(path, "the model")
    # ONNX's parser is recursive, and would overflow the stack.
    if _most_open_brackets(text) > _MOST_OPEN_BRACKETS:
        raise too_deep(path)
    try:
        model = onnx.parser.parse_model(text)
    except DecodeError:
        raise too_deep(path) from None
    except (onnx.parser.ParseError, RuntimeError, ValueError, IndexError) as error:
        raise UsageError(f"{path} is not in ONNX's text syntax{_reason(error)}") from None
    if not model.graph.output:
        raise UsageError(f"{path}: its graph has no outputs")
    if not model.opset_import:
        model.opset_import.add(domain="", version=_OPSET)
    model.ir_version = model.ir_version or max(onnx.helper.find_min_ir_version_for([*model.opset_import], True), 4)
    return stored("text", model)

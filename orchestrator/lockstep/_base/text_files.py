"""Turns text files into text."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import webencodings

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import UsageError
from lockstep._base.files import first_bytes

# This matches colours, and the NULs of a serial line.
_CONSOLE_CODES = r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\n]*\x07|\x00"


def check_encoding(name: str) -> None:
    try:
        b"\0\0\0\0".decode(name)
    except (LookupError, ValueError):
        raise UsageError(f"--encoding {name}: give the name of an encoding, such as utf-8, gbk or cp1252") from None


def _decoded(data: bytes, encoding: str | None, errors: str = "strict") -> str:
    """Decodes in the given encoding, or else in UTF-8 unless a byte order mark says UTF-16. Lines end as on Unix."""
    text: str = data.decode(encoding, errors) if encoding else webencodings.decode(data, "utf-8", errors)[0]
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


@dataclass(frozen=True)
class TextReader:
    encoding: str | None = None
    # Whoever reads a user's files with it adds what is worth saying of them.
    notes: list[Diagnostic] = field(default_factory=list)
    # This says what the user can do about a file in another encoding.
    remedy: str = "pass --encoding"

    def read(self, path: Path, what: str) -> str:
        first_bytes(path, what)
        try:
            text = _decoded(path.read_bytes(), self.encoding)
        except UnicodeDecodeError as error:
            line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
            encoding = (self.encoding or error.encoding).upper()
            fault = f"the byte 0x{error.object[error.start]:02X} is not valid in the encoding {encoding}"
            raise UsageError(f"{path}, line {line}: {fault}: mend that line, or {self.remedy}") from None
        if "\0" in text:
            raise UsageError(f"{path} is no text, or has an unknown encoding: {self.remedy}")
        return text

    def read_console_log(self, path: Path, what: str) -> str:
        """Drops colours and NULs, and spells out the other noise of a serial line."""
        first_bytes(path, what)
        data = path.read_bytes()
        text = _decoded(data, self.encoding, "backslashreplace")
        if text != _decoded(data, self.encoding, "ignore"):
            self.notes.append(Note.ENCODING.of(path=str(path)))
        return re.sub(_CONSOLE_CODES, "", text)


def read_text(path: Path, what: str) -> str:
    """Reads a file that --encoding does not apply to, such as a config."""
    return TextReader(remedy="save it as UTF-8, since --encoding is only for data").read(path, what)


def read_config(folders: Sequence[Path], name: str) -> Mapping[str, Any]:
    """Reads a JSON config from the first of the folders that has it."""
    for path in (folder / name for folder in folders if (folder / name).is_file()):
        try:
            table = json.loads(read_text(path, "the config"))
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not valid JSON: {error}") from error
        return table if isinstance(table, dict) else {}
    return {}

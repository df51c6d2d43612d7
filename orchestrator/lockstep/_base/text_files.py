"""Turns text files into text."""

import codecs
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep._base.diagnostics import Diagnostic, Note, of_kind
from lockstep._base.errors import UsageError
from lockstep._base.files import first_bytes

# These are what editors and spreadsheets save. With more to choose from, chardet misreads most short files.
_ENCODINGS = (
    "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp1251", "gb18030", "big5", "cp932",
    "cp949",
)  # fmt: skip
# This matches colours, and the NULs of a serial line.
_CONSOLE_CODES = r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\n]*\x07|\x00"


def check_encoding(name: str) -> None:
    try:
        b"\0\0\0\0".decode(name)
    except (LookupError, ValueError):
        raise UsageError(f"--encoding {name}: give the name of an encoding, such as utf-8, gbk or cp1252") from None


def _detected(data: bytes) -> str:
    import chardet

    # UTF-8 with a few stray bytes is still UTF-8, and any other encoding would garble all of it.
    text = data.decode(errors="replace")
    if len(text) - len(text.encode("ascii", "ignore")) >= 2 * text.count("\ufffd") and "\0" not in text:
        return "utf-8"
    # Western text has its accents one by one among plain letters, which is too little for chardet in a short file.
    is_western = not re.search(rb"[\x80-\xff].?[\x80-\xff]|\0", data)
    candidates = ["cp1252"] if is_western else _ENCODINGS
    found = chardet.detect(data, max_bytes=len(data), include_encodings=candidates, compat_names=False)
    return found["encoding"] or "utf-8"


@dataclass(frozen=True)
class TextReader:
    """Reads in the given encoding, or else in the one that chardet finds, which it names in `notes`."""

    encoding: str | None = None
    notes: list[Diagnostic] = field(default_factory=list)
    # This says what the user can do about a wrong guess.
    remedy: str = "pass --encoding"

    def read(self, path: Path, what: str, *, from_a_console: bool = False) -> str:
        """Returns the text with Unix line ends. In a console's log, the noise of a serial line is spelt out."""
        first_bytes(path, what)
        data = path.read_bytes()
        sample = data.replace(b"\0", b"") if from_a_console and 4 * data.count(0) < len(data) else data
        encoding = codecs.lookup(self.encoding or _detected(sample)).name
        try:
            text = data.decode(encoding, "backslashreplace" if from_a_console else "strict").removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            fault = f"the byte 0x{data[error.start]:02X} is not valid in the encoding {encoding.upper()}"
            raise UsageError(f"{path}, line {line}: {fault}: mend that line, or {self.remedy}") from None
        if "\0" in (text := re.sub(_CONSOLE_CODES, "", text) if from_a_console else text):
            raise UsageError(f"{path} is no text, or has an unknown encoding: {self.remedy}")
        # One note for each encoding is enough, since a folder may hold thousands of files.
        known = {note.facts["encoding"] for note in of_kind(self.notes, Note.ENCODING)}
        if not self.encoding and not encoding.startswith("utf-8") and encoding.upper() not in known:
            self.notes.append(Note.ENCODING.of(path=str(path), encoding=encoding.upper(), remedy=self.remedy))
        return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, what: str, notes: list[Diagnostic] | None = None) -> str:
    """Reads a file that --encoding does not apply to, such as a config."""
    return TextReader(None, [] if notes is None else notes, "save it as UTF-8").read(path, what)


def read_config(folders: Sequence[Path], name: str) -> Mapping[str, Any]:
    """Reads a JSON config from the first of the folders that has it."""
    for path in (folder / name for folder in folders if (folder / name).is_file()):
        try:
            table = json.loads(read_text(path, "the config"))
        except ValueError as error:
            raise UsageError(f"{path} is not valid JSON: {error}") from error
        return table if isinstance(table, dict) else {}
    return {}

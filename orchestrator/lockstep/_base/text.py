"""Makes text from models, files and engines safe to show."""

import re
from collections.abc import Mapping, Sequence

from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Spells out control characters, so that a name cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def valid_text(text: str) -> str:
    """Spells out the bytes of a file name that are not UTF-8, which neither JSON nor protobuf can hold."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def valid_values(texts: Mapping[str, str]) -> dict[str, str]:
    """Spells the values as `valid_text` does, since they may name files that are sent along."""
    return {name: valid_text(value) for name, value in texts.items()}


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def plain(text: str, style: str = "") -> Text:
    """Returns text that Rich never reads as markup."""
    return Text(printable(text), style=style)


def listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def shape_text(shape: Sequence[int | str]) -> str:
    return "x".join(map(str, shape)) or "scalar"

"""Parses the kinds of value that options take. A ValueError's message continues the option's name."""

import contextlib
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from configparser import RawConfigParser
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lockstep._base.files import given_path
from lockstep._base.limits import check_tensor
from lockstep._base.text import shape_text
from lockstep._config.options import Origin, Parser

_LARGEST_AMOUNT = 1e6
OPENMMLAB = "mm:"
FUNCTION_IN_FILE = re.compile(r"(.+\.py):(\w+)", re.DOTALL)


def file_of(name: str) -> Path:
    """Returns the file of a name that is a path, file.py:function or mm:CONFIG.py."""
    function = FUNCTION_IN_FILE.fullmatch(name)
    return Path(function[1] if function else name.removeprefix(OPENMMLAB))


def with_file_moved(name: str, move: Callable[[Path], Path]) -> str:
    if name.startswith(OPENMMLAB):
        return f"{OPENMMLAB}{move(file_of(name))}"
    function = FUNCTION_IN_FILE.fullmatch(name)
    return f"{move(Path(function[1]))}:{function[2]}" if function else str(move(Path(name)))


def is_file_name(model: str) -> bool:
    return bool(model) and not model.startswith(("ops:", "hf:"))


def as_list(value: Any) -> list[Any]:
    return [*value] if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def parse_whole(value: Any, least: int = 1, most: float = math.inf) -> int:
    if not isinstance(value, numbers.Integral | str) or not re.fullmatch("-?[0-9]+", str(value)):
        raise ValueError(f"must be a whole number, not {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"must be {f'at least {least}' if int(value) < least else f'at most {most}'}, not {value}")
    return int(value)


@dataclass(frozen=True)
class SizeRange:
    """Holds the least and the greatest size of a dimension."""

    low: int
    high: int

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"


def parse_size(given: Any) -> int | SizeRange:
    if not isinstance(given, str) or ".." not in given:
        return parse_whole(given)
    low, high = (parse_whole(end.strip()) for end in given.split("..", 1))
    if low > high:
        raise ValueError(f"{given}: write the smaller size first")
    return SizeRange(low, high) if low < high else low


def parse_amount(given: Any, *, zero_allowed: bool) -> float:
    with contextlib.suppress(ValueError, TypeError):
        if 0 < (value := float(given)) <= _LARGEST_AMOUNT or (zero_allowed and value == 0):
            return value
    raise ValueError(f"{given}: give a number {'from' if zero_allowed else 'above'} 0, up to a million")


def parse_shape(given: Any) -> tuple[int, ...]:
    text = shape_text(as_list(given)) if not isinstance(given, str) else given
    if not re.fullmatch(r"\s*[1-9][0-9]*(\s*[x×,]\s*[1-9][0-9]*)*\s*", text, re.IGNORECASE):
        raise ValueError(f"{text!r} is no shape: write sizes above zero, as in 1x3x224x224")
    shape = tuple(int(size[:20]) for size in re.findall("[0-9]+", text))
    check_tensor("a tensor", shape, 1)  # This comes before any service starts.
    return shape


def _text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"must be text, not {value!r}")
    return os.fspath(value)


def _switch(value: Any) -> bool:
    if (word := str(value).lower()) not in RawConfigParser.BOOLEAN_STATES:
        raise ValueError(f"is true or false, not {value!r}")
    return RawConfigParser.BOOLEAN_STATES[word]


def _path(value: Any, origin: Origin) -> Path:
    if origin.folder is None:
        return Path(_text(value))
    if not (path := given_path(_text(value), origin.folder)).exists():
        raise ValueError(f"is not found: there is no file {path}")
    return path


def _data(value: Any, origin: Origin) -> Any:
    """Takes a path or, from Python, an array or arrays by name. A bare array gets the empty name."""
    if isinstance(value, str | os.PathLike) or origin.folder is not None:
        return _path(value, origin)
    import numpy as np

    return {name: np.asarray(x) for name, x in (value.items() if isinstance(value, Mapping) else [("", value)])}


def whole(least: int, most: float = math.inf) -> Parser:
    return Parser(lambda value, _: parse_whole(value, least, most), int)


def amount(*, zero_allowed: bool) -> Parser:
    return Parser(lambda value, _: parse_amount(value, zero_allowed=zero_allowed), float)


def matching(pattern: str, expected: str, flag_type: Any = str) -> Parser:
    def parse(value: Any, _: Origin) -> str:
        if not re.fullmatch(pattern, str(value)):
            raise ValueError(f"is {expected}, not {value!r}")
        return str(value)

    return Parser(parse, flag_type)


def one_of(*words: str) -> Parser:
    return matching("|".join(words), " or ".join(words), Literal[words])


def several(parser: Parser) -> Parser:
    """Takes a repeated flag, a list, or a single value."""
    return Parser(lambda value, origin: tuple(parser.parse(one, origin) for one in as_list(value)), list[str])


def by_name(parse: Callable[[Any], Any], example: str = "") -> Parser:
    """Takes repeated NAME=VALUE flags, or a table. Without an `example`, a value with no name is keyed by None."""

    def parse_table(given: Any, _: Origin) -> dict[str | None, Any]:
        # A tensor's name may hold `=`, so the last one counts.
        pairs = given.items() if isinstance(given, Mapping) else [str(x).rpartition("=")[::2] for x in as_list(given)]
        table = {}
        for name, value in pairs:
            if example and not name:
                raise ValueError(f"{value}: write it as in {example}")
            if (name or None) in table:
                raise ValueError(f"{name}={value}: {name or 'it'} is given twice")
            try:
                table[name or None] = parse(value)
            except ValueError as error:
                raise ValueError(f"{name}: {error}" if name else str(error)) from None
        return table

    return Parser(parse_table, list[str])


TEXT = Parser(lambda value, _: _text(value))
SWITCH = Parser(lambda value, _: _switch(value), bool)
PATH, DATA = Parser(_path, Path), Parser(_data, Path)
# This is a path, or file.py:function.
CODE = Parser(lambda name, origin: with_file_moved(_text(name), lambda file: _path(file, origin)))
TOLERANCES = by_name(lambda value: parse_amount(value, zero_allowed=True))
SHAPE = Parser(lambda value, _: parse_shape(value))

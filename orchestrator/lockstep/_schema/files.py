"""Starts a report, and turns one into JSON and back."""

import json
import re
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from lockstep import __version__
from lockstep._base.errors import UsageError
from lockstep._base.text import valid_text
from lockstep._schema.report import FORMAT, Host, Report
from lockstep_common.host import describe_host


class NotAReport(UsageError):
    """Reports a JSON file of another kind."""


def command_words() -> list[str]:
    return ["lockstep", *map(valid_text, sys.argv[1:])]


def new_report() -> Report:
    return Report(
        format=FORMAT,
        lockstep_version=__version__,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        command=command_words(),
        host=Host(**describe_host()),
        cases=[],
    )


def _encodable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_encodable(key): _encodable(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(part) for part in value]
    return valid_text(value) if isinstance(value, str) else value


def json_text(record: BaseModel, indent: int | None = None) -> str:
    """Returns strict ASCII JSON, even where a file's name holds bytes that are not UTF-8."""
    return to_json(_encodable(record.model_dump()), indent=indent, ensure_ascii=True, inf_nan_mode="null").decode()


def report_json(report: BaseModel) -> str:
    # A number on a line of its own is an item of a list, and its indentation would take more room than it does.
    return re.sub(r"\n +(?=[-0-9])", " ", json_text(report, indent=1)) + "\n"


def report_path(given: Path) -> Path:
    return given / "report.json" if given.is_dir() else given


def read_report(given: Path) -> Report:
    """Reads a report from a file, or from the folder that a run wrote."""
    path = report_path(given)
    try:
        table = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON, or is truncated: {error}") from error
    if not isinstance(table, dict) or not {"format", "cases"} <= table.keys():
        raise NotAReport(f"{path} is no Lockstep report: it lacks `format` or `cases`")
    if table["format"] != FORMAT:
        raise UsageError(f"{path} has format {table['format']!r}, and this Lockstep reads {FORMAT}: upgrade Lockstep")
    try:
        return Report.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg'].lower()}") from error

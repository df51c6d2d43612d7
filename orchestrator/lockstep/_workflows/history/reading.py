"""Finds the reports in a folder, and reads them without their samples, which are most of each file."""

import functools
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from pydantic import TypeAdapter

from lockstep._base.diagnostics import Caution, Diagnostic
from lockstep._base.errors import UsageError
from lockstep._output.reports import UNFINISHED
from lockstep._schema.files import NotAReport, read_report
from lockstep._schema.outputs import Output
from lockstep._schema.renamed_engines import rename_engines
from lockstep._schema.report import FORMAT, Case

_OUTPUTS = TypeAdapter(list[Output])
_UNREAD = ("rounds", "profile", "outputs")
# Most reports have the very outputs of the one before, which are then read only once.
_OUTPUTS_KEPT = 512
_decode = msgspec.json.Decoder().decode
_Fields = dict[str, msgspec.Raw]


class StoredReport(msgspec.Struct):
    format: Any = None
    created: str = ""
    cases: list[_Fields] | None = None


def _decoded(path: Path) -> StoredReport:
    try:
        return msgspec.json.decode(path.read_bytes(), type=StoredReport)
    except (msgspec.DecodeError, RecursionError):
        # The full reader takes what editors and shells save, and names any fault.
        return msgspec.json.decode(read_report(path).model_dump_json(), type=StoredReport)


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != UNFINISHED]
        yield from (Path(parent, name) for name in names if name.lower().endswith(".json") and name[0] != ".")


def dated_reports(folder: Path, notes: list[Diagnostic]) -> list[tuple[datetime, Path]]:
    """Returns the reports below a folder, the oldest first. Those that cannot be read are named in `notes`."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is no folder")
    found = []
    for path in filter(Path.is_file, _files(folder)):
        try:
            # The result of `conformance` has cases too, but no date.
            if ((stored := _decoded(path)).cases is None or not stored.created) and path.name != "report.json":
                continue
            if stored.format != FORMAT or stored.cases is None:
                read_report(path)
            created = datetime.fromisoformat(stored.created)
            found.append((created.replace(tzinfo=created.tzinfo or UTC), path))
        except (UsageError, OSError) as error:
            # Other JSON files are none of our business.
            if not isinstance(error, NotAReport) or path.name == "report.json":
                notes.append(Caution.REPORT_LEFT_OUT.of(message=str(error)))
        except ValueError:
            notes.append(Caution.REPORT_LEFT_OUT.of(message=f"{path} has no date in `created`"))
    return sorted(found)


@functools.lru_cache(_OUTPUTS_KEPT)
def _outputs_in(text: bytes) -> list[Output]:
    return _OUTPUTS.validate_json(text)


class StoredCase:
    """Holds a case without its samples. Raises ValueError if it is damaged."""

    def __init__(self, fields: _Fields) -> None:
        results = msgspec.json.decode(fields.get("results", b"[]"), type=list[_Fields])
        # The backends that --against has added stand for an earlier report.
        results = [one for one in results if not _decode(one.get("is_baseline", b"false"))]
        table = {key: _decode(raw) for key, raw in fields.items() if key != "results"}
        lean = [{key: _decode(raw) for key, raw in one.items() if key not in _UNREAD} for one in results]
        self.case = Case.model_validate(table | {"results": lean})
        # This holds the outputs of each result, still as JSON.
        self.outputs_json = [bytes(one.get("outputs", b"[]")) for one in results]
        for result, text in zip(self.case.results, self.outputs_json, strict=True):
            result.outputs = _outputs_in(text)


def stored_cases(path: Path) -> list[StoredCase]:
    try:
        stored = [StoredCase(fields) for fields in _decoded(path).cases or ()]
    except ValueError as error:
        read_report(path)
        raise UsageError(f"{path}: {error}") from error
    rename_engines([one.case for one in stored])
    return stored

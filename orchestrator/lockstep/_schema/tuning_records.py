"""Reads and writes tuning records, with one line of JSON for each trial. A service makes them."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from lockstep._base.cache import cache_root, fingerprint, locked
from lockstep._base.errors import UsageError
from lockstep._base.text_files import read_text

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_AUTOTVM = "an AutoTVM log"
# Records are matched by these, so an editor's stray spaces must not count.
_Name = Annotated[str, AfterValidator(lambda text: " ".join(text.split()))]


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class _Tile(_Open):
    rows: PositiveInt
    columns: PositiveInt
    band_kb: NonNegativeInt
    unroll: PositiveInt


class Record(_Open):
    format: Literal[1]
    task: _Name
    machine: _Name
    sizes: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
    tile: _Tile
    ms: _Positive | None = None
    relative: _Positive | None = None
    error: str | None = None


def default_records_file(engine: str) -> Path:
    return cache_root() / "tuning" / f"{engine}.jsonl"


def _foreign(table: object) -> str | None:
    if isinstance(table, dict) and ({"input", "config", "result"} <= table.keys() or {"i", "r"} <= table.keys()):
        is_ansor = "i" in table and str(table.get("v", "")).startswith("v")
        return "an auto-scheduler log" if is_ansor else _AUTOTVM
    return "a MetaSchedule database" if isinstance(table, list) and len(table) == 2 else None


def _parse(line: str, where: str) -> Record | str | None:
    """Returns a line of AutoTVM's as it is."""
    try:
        table = json.loads(line)
    except (ValueError, RecursionError):
        # The line was cut short as it was written.
        if any(start.startswith(line[:8]) for start in ('{"format"', '{"input"')) and line.count("{") > line.count("}"):
            return None
        raise UsageError(f"{where} is no tuning record: each line must be one object of JSON") from None
    if (kind := _foreign(table)) == _AUTOTVM:
        return line
    if kind:
        advice = "give its folder as tvm:database=DIR" if isinstance(table, list) else "tune again with trials=N"
        raise UsageError(f"{where}: this is {kind}, whose schedules do not apply here: {advice}")
    try:
        return Record.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("format",) and isinstance(first["input"], int):
            raise UsageError(f"{where} has format {first['input']}, and this Lockstep reads 1: upgrade it") from None
        field = ".".join(map(str, first["loc"]))
        raise UsageError(f"{where} is no tuning record: {field}: {first['msg'].lower()}") from None


def _read(path: Path) -> list[Record | str]:
    lines = enumerate(map(str.strip, read_text(path, "the records").split("\n")), 1)
    found = (_parse(line, f"{path}, line {number}") for number, line in lines if line and not line.startswith("#"))
    return [record for record in found if record]


def count_kinds(path: Path) -> tuple[int, int]:
    """Returns how many of a file's records are Lockstep's, and how many are AutoTVM's."""
    kinds = [isinstance(record, Record) for record in _read(path)]
    return kinds.count(True), kinds.count(False)


def needs_relay(path: Path) -> str:
    advice = "name your own build of it with tvm:wheel= or tvm:image=, or tune again with trials=N"
    return f"{path}: this is {_AUTOTVM}, which only a TVM with Relay can apply: {advice}"


def read_records(path: Path, *, allows_autotvm: bool = False) -> list[Record]:
    """Returns Lockstep's own records. A file may hold AutoTVM's lines beside them, from a TVM with Relay."""
    found = _read(path)
    own = [record for record in found if isinstance(record, Record)]
    if found and not own and not allows_autotvm:
        raise UsageError(needs_relay(path))
    return own


def holds_records(path: Path) -> bool:
    try:
        return bool(read_records(path))
    except UsageError:
        return False


def record_lines(path: Path | None) -> list[str]:
    """Returns the records as lines of JSON, which is how a service takes them."""
    found = _read(path) if path and path.exists() else []
    return [record if isinstance(record, str) else record.model_dump_json() for record in found]


def append_record(path: Path, line: str) -> None:
    """Puts a record on disk before the next trial starts, and on a line of its own whatever an interrupt left."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(f"records-{fingerprint(path.resolve())}"), path.open("a+b") as file:
            size = file.tell()
            if size and os.pread(file.fileno(), 2, 0) in (b"\xff\xfe", b"\xfe\xff"):
                raise UsageError(f"cannot add to {path}, which is UTF-16: save it as UTF-8")
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                line = f"\n{line}"
            file.write(line.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise UsageError(f"cannot write the records {path}: {error.strerror}") from error


def best_per_task(records: Iterable[Record]) -> list[Record]:
    best: dict[tuple[str, str], Record] = {}
    for record in sorted((record for record in records if record.relative), key=lambda record: record.relative or 1):
        best.setdefault((record.machine, record.task), record)
    return [best[key] for key in sorted(best)]

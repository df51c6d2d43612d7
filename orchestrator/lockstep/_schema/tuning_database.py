"""Reads and adds to a MetaSchedule database, whose two files are in TVM's own format.

A service sends and takes its lines with the workload's hash in place of its position, so two runs can add at once.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lockstep._base.cache import fingerprint, locked
from lockstep._base.errors import UsageError
from lockstep._base.text_files import read_text

WORKLOADS = "database_workload.json"
RECORDS = "database_tuning_record.json"


def _rows(path: Path, kinds: tuple[type, type]) -> Iterator[list[Any]]:
    text = read_text(path, "the database") if path.exists() else ""
    for number, line in enumerate(text.split("\n"), 1):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            # It is empty, or was cut short as it was written.
            if not line.strip() or line.count("[") > line.count("]"):
                continue
            row = None
        if not (isinstance(row, list) and tuple(map(type, row)) == kinds):
            raise UsageError(f"{path}, line {number} is not as MetaSchedule writes it")
        yield row


def check_database(folder: Path) -> None:
    if missing := [name for name in (WORKLOADS, RECORDS) if not (folder / name).is_file()]:
        raise UsageError(f"{folder} is no MetaSchedule database: it lacks {missing[0]}")


def database_lines(folder: Path) -> list[str]:
    workloads = [*_rows(folder / WORKLOADS, (str, str))]
    lines = [json.dumps({"workload": workload}) for workload in workloads]
    for position, record in _rows(folder / RECORDS, (int, list)):
        if not 0 <= position < len(workloads) or len(record) != 4:
            raise UsageError(f"{folder / RECORDS} has a record that fits no workload in {WORKLOADS}")
        lines.append(json.dumps({"of": workloads[position][0], "record": record}))
    return lines


def _append(path: Path, row: list[Any]) -> None:
    with path.open("a+b") as file:
        file.seek(0)
        content = file.read()
        last = content.rpartition(b"\n")[2]
        # TVM cannot read a line that an interrupt has cut short, so that one goes.
        if last.count(b"[") > last.count(b"]"):
            file.truncate(len(content) - len(last))
        elif last:
            file.write(b"\n")
        file.write(json.dumps(row, separators=(",", ":")).encode() + b"\n")


def add_to_database(folder: Path, line: dict[str, Any]) -> None:
    """Raises OSError if it cannot be written."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(f"records-{fingerprint(folder.resolve())}"):
        hashes = [row[0] for row in _rows(folder / WORKLOADS, (str, str))]
        if "record" in line:
            _append(folder / RECORDS, [hashes.index(line["of"]), line["record"]])
        elif line["workload"][0] not in hashes:
            _append(folder / WORKLOADS, line["workload"])
            (folder / RECORDS).touch()

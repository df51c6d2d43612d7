"""Decides where a backend's tuning results are kept, and moves them to and from there as lines of JSON."""

import json
from collections.abc import Mapping
from pathlib import Path

from lockstep._base.cache import cache_root
from lockstep._base.errors import UsageError
from lockstep._base.files import given_path
from lockstep._schema import tuning_records
from lockstep._schema.tuning_database import add_to_database, check_database, database_lines
from lockstep_common.manifest import EngineManifest

# A TVM with Relay tunes with AutoTVM, whose log then lies in the database's folder.
_AUTOTVM_LOG = "autotvm.log"


def _autotvm_log(path: Path, *, tunes: bool, is_own_build: bool) -> Path:
    own, autotvm = tuning_records.count_kinds(path) if path.exists() or not tunes else (0, 0)
    if own and not (autotvm and is_own_build):
        raise UsageError(f"{path} holds records of Lockstep's own compiler: write tvm-lockstep in place of tvm")
    if autotvm and not is_own_build:
        raise UsageError(tuning_records.needs_relay(path))
    if not is_own_build:
        advice = "write tvm-lockstep in place of tvm for Lockstep's own compiler, or give database=DIR for MetaSchedule"
        raise UsageError(f"records= is the log of a TVM with Relay: {advice}")
    return path


def store_for(
    engine: EngineManifest, options: Mapping[str, str], folder: Path, *, build: str, tunes: bool, is_own_build: bool
) -> Path:
    """Returns the file or the folder, and checks what it holds. `build` names the release or the build."""
    assert engine.tuning
    records, database = (options.get(name or "") for name in (engine.tuning.records, engine.tuning.database))
    if not engine.tuning.database:
        path = given_path(records, folder) if records else tuning_records.default_records_file(engine.family)
        if path.exists() or not tunes:
            # An engine of the user's own may take AutoTVM's lines, and earlier releases put them into the default file.
            tuning_records.read_records(path, allows_autotvm=is_own_build or not records)
        return path
    if records:
        return _autotvm_log(given_path(records, folder), tunes=tunes, is_own_build=is_own_build)
    # One release cannot read another's workloads.
    path = given_path(database, folder) if database else cache_root() / "tuning" / f"{engine.name}-{build}"
    if path.is_file():
        raise UsageError(f"{path} is a file, and a MetaSchedule database is a folder")
    if not tunes and not (path / _AUTOTVM_LOG).exists():
        check_database(path)
    database_lines(path)
    return path


def stored_lines(path: Path | None) -> list[str]:
    if path and path.is_dir():
        return [*database_lines(path), *tuning_records.record_lines(path / _AUTOTVM_LOG)]
    return tuning_records.record_lines(path)


def store_line(path: Path, line: str, *, is_folder: bool) -> None:
    table = json.loads(line)
    if "workload" in table and not is_folder:
        raise UsageError(
            f"{path} is for AutoTVM's log, and this build of TVM tunes with MetaSchedule: give database=DIR"
        )
    if not is_folder or "config" in table:
        tuning_records.append_record(path / _AUTOTVM_LOG if is_folder else path, line)
        return
    try:
        add_to_database(path, table)
    except OSError as error:
        raise UsageError(f"cannot write the database {path}: {error.strerror}") from error

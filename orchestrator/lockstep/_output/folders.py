"""Provides the one way in which results reach an output folder.

A result is made in a staging folder, and is moved into place once it is whole. A record in the output folder holds
the hash of every file that Lockstep put there, and only a file that still has its hash is ever replaced or removed.
"""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from lockstep._base.errors import UsageError
from lockstep._output.recognising import unrecorded_files
from lockstep_proto._blobs import file_sha256, inside

RECORD = ".lockstep-files.json"
_RECORD_FORMAT = 1
# An export never removes these, since its folder may have served as --out too.
_OF_A_RUN = ("report.json", "report.html", "bisect.json", "locate.json", "outputs", "repro", "export", "unfinished")
# Each file has one hash, or two while it is being replaced.
_Hashes = Mapping[Path, Sequence[str]]


def make_folder(folder: Path, flag: str) -> Path:
    """Creates the folder before the run, so that no result is lost to it afterwards."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{flag} {folder}: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise UsageError(f"{flag} {folder}: it is not writable")
    return folder


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    """Reports a failure to write under the name that the user knows, and not under that of the staged file."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {target}: {error.strerror or error}") from error


def files_below(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.name != RECORD)


def _read_record(folder: Path) -> _Hashes:
    try:
        record = json.loads((folder / RECORD).read_bytes())
        if record["format"] != _RECORD_FORMAT:
            raise UsageError(f"{folder} was written by a later Lockstep: upgrade, or choose another folder")
        return {inside(folder, name): hashes for name, hashes in record["files"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # Without a record, less is replaced.
        return {}


def _own_files(folder: Path) -> _Hashes:
    recorded = _read_record(folder)
    return {**recorded, **{path: [file_sha256(path)] for path in unrecorded_files(folder, recorded)}}


def _is_unchanged(path: Path, own: _Hashes) -> bool:
    return path in own and path.is_file() and not path.is_symlink() and file_sha256(path) in own[path]


def _check_file(path: Path, own: _Hashes) -> None:
    if os.path.lexists(path) and not _is_unchanged(path, own):
        fault = "has changed since Lockstep wrote it" if path in own else "exists, and Lockstep did not write it"
        raise UsageError(f"{path} {fault}: move it, or choose another folder")
    if blocker := next((parent for parent in path.parents if parent.is_file()), None):
        raise UsageError(f"{blocker} is a file, where Lockstep needs a folder: move it, or choose another folder")


def check_files(folder: Path, names: Sequence[str]) -> None:
    """Raises UsageError if writing these files would replace something of the user's."""
    own = _own_files(folder)
    for name in names:
        _check_file(folder / name, own)


def check_part(folder: Path, part: str, kind: str, marker: str) -> None:
    """Raises UsageError unless the subfolder `part` is new, empty, or an unchanged result with the file `marker`."""
    target = folder / part
    own = {path: hashes for path, hashes in _own_files(folder).items() if path.is_relative_to(target) and path.exists()}
    if target.exists() and target / marker not in own and (not target.is_dir() or any(target.glob("[!._]*"))):
        raise UsageError(f"{target} exists and is no earlier {kind}: move it, or choose another place")
    for path in own:
        _check_file(path, own)


class Staging:
    """Manages a hidden folder inside an output folder. What is put into `files` is moved out of it by `publish`."""

    def __init__(self, folder: Path, kind: str = "partial") -> None:
        self.folder, self._prefix = folder, f".lockstep-{kind}-"
        with writing(folder):
            self.path = Path(tempfile.mkdtemp(dir=folder, prefix=self._prefix))
            self.files = self.path / "files"
            self.files.mkdir()
            # The lock tells other runs that this one is alive.
            self._lock = (self.path / "lock").open("wb")
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def close(self, *, keep: bool = False) -> None:
        self._lock.close()
        if not keep:
            shutil.rmtree(self.path, ignore_errors=True)

    def write(self, name: str, text: str) -> None:
        with writing(self.folder / name):
            try:
                (self.files / name).write_text(text, encoding="utf-8", newline="")
            except BaseException:
                (self.files / name).unlink(missing_ok=True)
                raise

    def remove_abandoned(self) -> None:
        """Removes the staging folders of this kind that killed runs have left."""
        for path in self.folder.glob(f"{self._prefix}*/lock"):
            with contextlib.suppress(OSError), path.open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path.parent)

    def publish(self, replaced_parts: Sequence[str] = (), *, into: str = "", accepted: Sequence[str] = ()) -> None:
        """Moves the staged files into the output folder, or into its subfolder `into`.

        Lockstep's earlier files in the subfolders `replaced_parts` are removed. The files named in `accepted` are
        replaced even if they have changed.
        """
        folder = self.folder
        moves = {folder / into / path.relative_to(self.files): path for path in files_below(self.files)}
        with writing(folder):
            own = {path: hashes for path, hashes in _own_files(folder).items() if path.exists()}
            for target in moves.keys() - {folder / name for name in accepted}:
                _check_file(target, own)
            stale = [
                path
                for path in own.keys() - moves.keys()
                if path.relative_to(folder).parts[0] not in {*_OF_A_RUN} - {*replaced_parts}
                if any(path.is_relative_to(folder / part) for part in replaced_parts) and _is_unchanged(path, own)
            ]
            new = {target: [_synced_sha256(path)] for target, path in moves.items()}
            # Both records are on disk before anything moves, so a full disk cannot stop this half way.
            during = self._record("during", own | {path: [*own.get(path, ()), *one] for path, one in new.items()})
            after = self._record("after", {path: own[path] for path in own.keys() - stale} | new)
            for target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
            during.replace(folder / RECORD)
            for target, path in moves.items():
                shutil.move(path, target)
            for path in stale:
                _remove(path, folder)
            after.replace(folder / RECORD)

    def set_aside(self) -> Path:
        """Gives the staged files a visible folder of their own, for a result that cannot take its place."""
        return self.files.rename(self.folder / self.path.name.removeprefix("."))

    def _record(self, name: str, hashes: _Hashes) -> Path:
        files = {path.relative_to(self.folder).as_posix(): hashes[path] for path in sorted(hashes)}
        (self.path / name).write_text(json.dumps({"format": _RECORD_FORMAT, "files": files}, indent=1) + "\n")
        return self.path / name


def _synced_sha256(path: Path) -> str:
    """Makes sure that the file is on disk, since a network file system reports a full disk only then."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return file_sha256(path)


def _remove(path: Path, folder: Path) -> None:
    path.unlink()
    with contextlib.suppress(OSError):  # A folder that holds more stays.
        for parent in path.relative_to(folder).parents[:-1]:
            (folder / parent).rmdir()


@contextlib.contextmanager
def publishing(folder: Path, *, is_whole_folder: bool = False) -> Iterator[Staging]:
    """Publishes what the block stages, unless it fails. With `is_whole_folder`, Lockstep's other files there go."""
    is_new = not folder.exists()
    try:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(Staging(folder)) as staging:
                staging.remove_abandoned()
                yield staging
                staging.publish([""] if is_whole_folder else [])
    finally:
        if is_new and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


def check_named_file(path: Path, is_ours: Callable[[Path], bool], kind: str) -> None:
    is_empty = path.is_file() and not path.stat().st_size
    if path.exists() and not is_empty and not (path.is_file() and is_ours(path)):
        raise UsageError(f"{path} exists and is no earlier {kind}: move it, or choose another place")


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields where to make a single file that the user has named. Such a file gets no record of its own."""
    with contextlib.closing(Staging(make_folder(path.parent, "the folder"))) as staging, writing(path):
        yield staging.files / path.name
        if path in _read_record(path.parent):
            staging.publish(accepted=[path.name])
        else:
            (staging.files / path.name).replace(path)

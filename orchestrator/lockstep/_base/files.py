"""Finds and reads files as people save them."""

import contextlib
import gzip
import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, cast

from lockstep._base.errors import UsageError


def given_path(text: str, folder: Path) -> Path:
    return folder / os.path.expanduser(text)  # noqa: PTH111 (pathlib's raises for a user who does not exist)


def first_bytes(path: Path, what: str) -> bytes:
    """Names what is wrong with a file before any reader can trip over it."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise UsageError(f"cannot read {what} {path}: {error.strerror}") from error
    if head.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not {what}: run `git lfs pull`")
    return head


@contextlib.contextmanager
def naming_damage(where: object) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise UsageError(f"{where} is damaged or truncated: {error}") from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file, through gzip if it is compressed."""
    is_packed = first_bytes(path, "the data").startswith(b"\x1f\x8b")
    with naming_damage(path), gzip.open(path) if is_packed else path.open("rb") as file:
        yield cast(IO[bytes], file)


def exactly(file: IO[bytes], count: int) -> bytes:
    if len(data := file.read(count)) < count:
        raise EOFError("it ends early")
    return data


def find_files(root: Path, suffixes: Collection[str] | None, skipped: Counter[str]) -> list[Path]:
    """Finds files at any depth and in any letter case, in the same order everywhere. Counts what it leaves out."""
    if not root.is_dir():
        return [root]
    found, seen = [], set()
    for folder, inner, names in os.walk(root, onerror=lambda _: skipped.update(["unreadable"]), followlinks=True):
        seen.add(os.path.realpath(folder))
        inner[:] = sorted(name for name in inner if os.path.realpath(Path(folder, name)) not in seen)
        for path in (Path(folder, name) for name in names):
            if any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts):
                skipped["hidden"] += 1
            elif suffixes is None or path.suffix.lower() in suffixes:
                found.append(path)
            else:
                skipped["of other kinds"] += 1
    return sorted(found)
